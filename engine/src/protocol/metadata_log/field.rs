//! The types of fields, in Kafka's flexible encoding.

use std::fmt;

use bytes::{Buf, BufMut};
use uuid::Uuid;

use crate::id::Id;

/// What is wrong with the bytes of a field.
pub type Flaw = &'static str;

const CUT_SHORT: Flaw = "it is cut short";

/// The bytes that are left of a record.
pub struct Reader<'a> {
    pub rest: &'a [u8],
    pub version: usize,
}

impl<'a> Reader<'a> {
    pub fn varint(&mut self) -> Result<usize, Flaw> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = u8::read(self)?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err("a varint has no end")
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Flaw> {
        self.rest.split_off(..len).ok_or(CUT_SHORT)
    }

    /// Gives each tagged field to `visit`, which need not read it.
    pub fn tags(
        &mut self,
        mut visit: impl FnMut(usize, &mut Self) -> Result<(), Flaw>,
    ) -> Result<(), Flaw> {
        for _ in 0..self.varint()? {
            let (tag, len) = (self.varint()?, self.varint()?);
            visit(tag, &mut Self { rest: self.take(len)?, version: self.version })?;
        }
        Ok(())
    }
}

pub fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A tagged field and its bytes, unless it has the value that its absence stands for.
pub fn tagged<As, T: Field<As> + Default + PartialEq>(
    tag: usize,
    value: &T,
) -> Option<(usize, Vec<u8>)> {
    (*value != T::default()).then(|| {
        let mut bytes = Vec::new();
        value.write(&mut bytes);
        (tag, bytes)
    })
}

pub fn put_tags(out: &mut Vec<u8>, tags: &[Option<(usize, Vec<u8>)>]) {
    put_varint(out, tags.iter().flatten().count());
    for (tag, bytes) in tags.iter().flatten() {
        put_varint(out, *tag);
        put_varint(out, bytes.len());
        out.extend(bytes);
    }
}

/// A value with a form on the wire. `As` chooses the form where a type has no obvious one.
pub trait Field<As = ()>: Sized {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! integers {
    ($($type:ty: $get:ident),*) => {$(
        impl Field for $type {
            fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
                reader.rest.$get().map_err(|_| CUT_SHORT)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_be_bytes());
            }
        }
    )*};
}

integers!(u8: try_get_u8, i8: try_get_i8, u16: try_get_u16, i16: try_get_i16, i32: try_get_i32,
    i64: try_get_i64);

impl Field for bool {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        Ok(u8::read(reader)? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl Field for Id {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        Ok(Self(Uuid::from_u128(reader.rest.try_get_u128().map_err(|_| CUT_SHORT)?)))
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.put_u128(self.0.as_u128());
    }
}

/// A value that starts with its length plus one, so that a zero can stand for null.
trait Counted: Field {}

impl Counted for String {}
impl<T: Field> Counted for Vec<T> {}

impl<T: Counted> Field for Option<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        match reader.rest {
            [0, ..] => reader.take(1).map(|_| None),
            _ => T::read(reader).map(Some),
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(out),
            None => out.push(0),
        }
    }
}

impl Field for String {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        let len = reader.varint()?.checked_sub(1).ok_or("a string is null")?;
        Ok(Self::from_utf8_lossy(reader.take(len)?).into_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        put_varint(out, self.len() + 1);
        out.extend(self.as_bytes());
    }
}

/// Null counts as empty.
impl<T: Field> Field for Vec<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        // Each element takes a byte at least, so a false length ends in an error before it costs.
        (1..reader.varint()?).map(|_| T::read(reader)).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        put_varint(out, self.len() + 1);
        self.iter().for_each(|element| element.write(out));
    }
}

/// The form of an optional number in which `NONE` means that there is none.
pub struct Unless<const NONE: i8>;

impl<T: Field + Copy + PartialEq + From<i8>, const NONE: i8> Field<Unless<NONE>> for Option<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        Ok(Some(T::read(reader)?).filter(|&number| number != NONE.into()))
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.unwrap_or(NONE.into()).write(out);
    }
}

/// A switch that is turned on (1), turned off (-1) or left alone (0).
impl Field for Option<bool> {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        Ok(Some(i8::read(reader)?).filter(|&sign| sign != 0).map(|sign| sign > 0))
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.map_or(0_i8, |on| if on { 1 } else { -1 }).write(out);
    }
}

/// Bytes that help to guess a password, so `Debug` leaves them out.
#[derive(Clone, PartialEq, Eq)]
pub struct Hidden(pub Vec<u8>);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

impl Field for Hidden {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        Vec::read(reader).map(Self)
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
    }
}

/// Declares structs and their form on the wire: the fields in order, each with the first version
/// that has it, and then the tagged ones by number. What is absent has its type's default.
macro_rules! layouts {
    ($(
        $(#[$doc:meta])*
        $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty $([since $since:literal])?,)*
        } $(+ tagged {
            $($(#[$tag_doc:meta])* $tag:literal $extra:ident: $extra_type:ty $([as $form:ty])?,)*
        })?
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
            $($($(#[$tag_doc])* pub $extra: $extra_type,)*)?
        }

        impl Field for $name {
            fn read(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
                $(let $field = match reader.version {
                    $(..$since => Default::default(),)?
                    _ => <$type as Field>::read(reader)?,
                };)*
                $($(let mut $extra = <$extra_type>::default();)*)?
                reader.tags(|_tag, _value| {
                    $($(if _tag == $tag {
                        $extra = <$extra_type as Field<$($form)?>>::read(_value)?;
                    })*)?
                    Ok(())
                })?;
                Ok(Self { $($field,)* $($($extra,)*)? })
            }

            fn write(&self, out: &mut Vec<u8>) {
                $(<$type as Field>::write(&self.$field, out);)*
                put_tags(out, &[$($(tagged::<layouts!(@form $($form)?), _>($tag, &self.$extra),)*)?]);
            }
        }
    )*};
    (@form) => { () };
    (@form $form:ty) => { $form };
}

pub(super) use layouts;
