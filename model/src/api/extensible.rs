//! Lets a type gain fields without breaking programs whose struct literals list every
//! field.

/// Declares a type twice. The first type has a fixed list of fields. The second has those and
/// more, and is what the server uses. `From` converts both ways, and drops the added fields on the
/// way back.
macro_rules! extensible {
    (
        $(#[doc = $doc:literal])*
        $(#[derive($($derived:ident),*)])?
        #[serde($($container:tt)*)]
        pub struct $fixed:ident { $($(#[$($meta:tt)*])* pub $field:ident: $kind:ty,)* }
        pub struct $spec:ident { $($(#[$($added_meta:tt)*])* pub $added:ident: $added_kind:ty,)* }
    ) => {
        $(#[doc = $doc])*
        #[doc = ""]
        #[doc = concat!("[`", stringify!($spec), "`] has more fields.")]
        #[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
        $(#[derive($($derived),*)])?
        #[serde($($container)*)]
        pub struct $fixed { $($(#[$($meta)*])* pub $field: $kind,)* }

        $(#[doc = $doc])*
        #[doc = ""]
        #[doc = "Later releases add fields. In Rust, end a literal of it with `..Default::default()`."]
        #[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
        $(#[derive($($derived),*)])?
        #[serde($($container)*)]
        #[schema(as = $fixed)]
        pub struct $spec {
            $($(#[$($meta)*])* pub $field: $kind,)*
            $(
                $(#[$($added_meta)*])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $added: $added_kind,
            )*
        }

        impl From<$fixed> for $spec {
            fn from($fixed { $($field,)* }: $fixed) -> Self {
                Self { $($field,)* $($added: None,)* }
            }
        }

        impl From<$spec> for $fixed {
            fn from($spec { $($field,)* .. }: $spec) -> Self {
                Self { $($field,)* }
            }
        }
    };
}

pub(super) use extensible;
