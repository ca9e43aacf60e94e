//! Macros for a release's `public_items.rs`. Each uses items as a caller would, in code that is never run.

pub fn any<T>() -> T {
    unreachable!("only the type is needed")
}

/// `functions!(name(Argument, …) -> Result, …)`
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?),*) => {
        $(let _ $(: $result)? = $name($(any::<$argument>()),*);)*
    };
}

/// `methods!(Type: name(&It, Argument, …) -> Result, …)`
macro_rules! methods {
    ($type:ident: $($name:ident($($argument:ty),*) $(-> $result:ty)?),*) => {{
        use $type as It;
        $(let _ $(: $result)? = $type::$name($(any::<$argument>()),*);)*
    }};
}

/// `fields!(Type: name: FieldType, …)`
macro_rules! fields {
    ($type:ident: $($name:tt: $field:ty),*) => {
        $(let _: &$field = &any::<$type>().$name;)*
    };
}

/// `variants!(Type: Plain, Tuple(_), Record { field, .. }, …)`
macro_rules! variants {
    ($type:ident: $($name:ident $(($($tuple:tt)*))? $({$($record:tt)*})?),*) => {
        $(let _ = matches!(any::<$type>(), $type::$name $(($($tuple)*))? $({$($record)*})?);)*
    };
}

pub(crate) use {fields, functions, methods, variants};
