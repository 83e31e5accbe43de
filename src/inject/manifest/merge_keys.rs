//! Reads YAML's merge key, `<<`, as kubectl does: it overwrites the keys that come before it. In the
//! YAML standard, and in our parser, a mapping's own keys win wherever they are.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::Spanned;

const MERGE_KEY: &str = "<<";

/// A value with its merge keys applied. The parser must pass on every key, in order.
pub(super) struct Merged(pub(super) Value);

impl<'de> Deserialize<'de> for Merged {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergingVisitor).map(Self)
    }
}

struct MergingVisitor;

impl<'de> Visitor<'de> for MergingVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut mapping = Map::new();
        while let Some((key, Merged(value))) = entries.next_entry::<Spanned<String>, _>()? {
            // With quotes it takes up more of the text, and is an ordinary key.
            let is_unquoted = key.defined.span().len() == MERGE_KEY.len() as u64;
            if key.value != MERGE_KEY || !is_unquoted {
                mapping.insert(key.value, value);
                continue;
            }
            let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
            // In a list of mappings, the first wins.
            for source in sources.into_iter().rev() {
                let Value::Object(source) = source else {
                    return Err(Error::custom("<< takes a mapping, or a list of mappings"));
                };
                mapping.extend(source);
            }
        }
        Ok(mapping.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Merged(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}
