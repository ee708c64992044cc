//! Enumerations whose values come from C, and so may be values that we do not know.

/// Defines a newtype with one constant for each known value, printed by name.
#[doc(hidden)]
#[macro_export]
macro_rules! __open_enum {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($repr:ty) {
            $($(#[$doc:meta])* $constant:ident = $value:expr => $text:literal,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name($repr);

        impl $name {
            $(
                #[doc = concat!("Printed as \"", $text, "\".")]
                $(#[$doc])*
                pub const $constant: Self = Self($value as $repr);
            )*

            /// Wraps a C value, known or not.
            pub const fn from_raw(value: $repr) -> Self {
                Self(value)
            }

            /// The C value.
            pub const fn raw(self) -> $repr {
                self.0
            }
        }

        impl ::std::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match *self {
                    $(Self::$constant => f.write_str(stringify!($constant)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($name)),
                }
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match *self {
                    $(Self::$constant => f.pad($text),)*
                    Self(other) => write!(f, "unknown ({other})"),
                }
            }
        }
    };
}

/// Gives `bitflags` types a `Display` that names known bits, shows the others in hex, and says
/// "none" for no bits.
#[doc(hidden)]
#[macro_export]
macro_rules! __display_flags {
    ($($name:ty),*) => {$(
        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                if self.is_empty() {
                    return f.write_str("none");
                }
                ::bitflags::parser::to_writer(self, f)
            }
        }
    )*};
}
