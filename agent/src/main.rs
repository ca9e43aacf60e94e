/// The entry point of `pinwarden`.
fn main() -> std::process::ExitCode {
    pinwarden::cli::main()
}
