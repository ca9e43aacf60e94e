//! `lscpu` as each version, architecture and locale prints it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each CPU's core, and what was guessed.
fn cores(text: &str) -> Result<(Vec<u64>, Vec<Guess>), String> {
    let document = if is_text(text) {
        text.into()
    } else {
        serde_json::from_str(&mend_json(text).unwrap_or(text.into())).unwrap()
    };
    let Listing { rows, guesses } = read(&document).unwrap()?;
    let mut rows = rows.as_array().unwrap().clone();
    rows.sort_by_key(|row| row["cpu"].as_u64());
    let guesses = guesses.into_iter().filter(|&guess| guess != Guess::Caches).collect();
    Ok((rows.iter().map(|row| row["core"].as_u64().unwrap()).collect(), guesses))
}

/// `lscpu -p` with these columns of cores and L1 caches.
fn parsable(cores: &[u32], caches: &[u32]) -> String {
    let row = |(cpu, (core, cache))| format!("{cpu},{core},0,,,{cache},{cache},0,0\n");
    format!(
        "# Ein Kommentar\n# CPU,Core,Socket,Node,,L1d,L1i,L2,L3\n{}",
        cores.iter().zip(caches).enumerate().map(row).collect::<String>()
    )
}

#[test]
fn cores_of_several_types_are_not_siblings() {
    let of = |numbers: &[u32], caches: &[u32]| cores(&parsable(numbers, caches)).unwrap().0;
    assert_eq!(of(&[0, 1, 0, 1], &[0, 1, 0, 1]), [0, 1, 0, 1]);
    assert_eq!(of(&[0, 1, 0, 1], &[0, 1, 2, 3]), [0, 1, 2, 3]);
    assert_eq!(of(&[0, 1, 0, 0], &[0, 1, 2, 3]), [0, 1, 2, 3]);
    assert_eq!(of(&[0, 0, 1, 1], &[0, 1, 2, 3]), [0, 0, 2, 2], "a virtual machine");
}

#[test]
fn offline_cpus_are_left_out_in_every_form() {
    for text in [
        "$ lscpu -e\nCPU NODE SOCKET CORE L1d:L1i ONLINE MHZ\n  0 0 0 0 0:0 ja 800,0\n  1 0 0 1 1:1 ja 800,0\n  2 - - - - nein -\n$ \n",
        "CPU NODE SOCKET CORE L1d:L1i ONLINE\r\n0 0 0 0 0:0 是\r\n1 0 0 1 1:1 是\r\n2 - - - ::: 否\r\n",
        "Architecture: aarch64\nThread(s) per core: 1\n\n# CPU,Core,Cluster,Node\n0,0,0,0\n1,1,0,0\n2,,,\n",
        "{\n\"cpus\": [{\n\"cpu\": 0,\n\"node\": 0,\n\"socket\": 0,\n\"core\": 0,\n\"mhz\": 800,0000\r\n},\
         {\"cpu\": \"1\", \"node\": \"0\", \"socket\": \"0\", \"core\": \"1\"},{\n\"cpu\": 2,\n\"core\": -,\n\"node\": -\n}]}",
    ] {
        assert_eq!(cores(text), Ok((vec![0, 1], vec![])), "{text}");
    }
}

#[test]
fn what_it_does_not_say_is_a_guess() {
    let summary = |threads: u32| {
        format!(
            "Architecture: x86_64\nOn-line CPU(s) list: 0-3\n  Thread(s) per core: {threads}\n  Socket(s): 1\nNUMA node(s): 1\nNUMA node0 CPU(s): 0-3\n"
        )
    };
    assert_eq!(cores(&summary(1)), Ok((vec![0, 1, 2, 3], vec![])));
    assert_eq!(cores(&summary(2)), Ok((vec![0, 1, 0, 1], vec![Guess::Numbering])));
    assert_eq!(cores(&parsable(&[0, 1, 0], &[0, 1, 2])).unwrap().1, [Guess::Packages]);
    assert_eq!(cores("CPU CORE\n0 0\n"), Ok((vec![0], vec![Guess::Sockets, Guess::Nodes])));
}

#[test]
fn a_part_of_the_output_is_refused() {
    let whole = parsable(&[0, 1, 2], &[0, 1, 2]);
    for (text, reason) in [
        (whole[..whole.len() - 8].to_owned(), "line 5"),
        (whole.replace("1,1,0,", "1,,0,"), "CPU 1 no core"),
        ("0,0,0,0\n1,1,0,0\n".into(), "names the columns"),
        (whole.clone() + "...\n", "line 6"),
        (whole.replace("1,1,0,,,1,1,0,0", "<snip>"), "line 4"),
        (whole.clone() + &parsable(&[0], &[0]), "several machines"),
        ("Architektur: x86_64\nCPU(s): 4\nThread(s) pro Kern: 2\n".into(), "lscpu -p"),
    ] {
        assert!(cores(&text).is_err_and(|error| error.contains(reason)), "{text}: {:?}", cores(&text));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn siblings_are_those_with_one_core_and_cache(numbers in prop::collection::vec(0..6_u32, 1..24)) {
        let first = |number: &u32| numbers.iter().position(|other| other == number).unwrap() as u64;
        prop_assert_eq!(cores(&parsable(&numbers, &numbers)).unwrap().0, numbers.iter().map(first).collect::<Vec<_>>());
    }
}
