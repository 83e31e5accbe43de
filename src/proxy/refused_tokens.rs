//! Remembers the callers' tokens that the apiserver has answered with 401.

use std::{collections::VecDeque, sync::Mutex};

use http::{HeaderValue, StatusCode};

use crate::support::{sync::lock, tls};

const CAPACITY: usize = 16;

#[derive(Default)]
pub(super) struct RefusedTokens(Mutex<VecDeque<HeaderValue>>);

impl RefusedTokens {
    pub(super) fn contains(&self, token: &HeaderValue) -> bool {
        lock(&self.0).iter().any(|refused| is_same(refused, token))
    }

    pub(super) fn note_answer(&self, token: HeaderValue, status: StatusCode) {
        let mut tokens = lock(&self.0);
        tokens.retain(|refused| !is_same(refused, &token));
        if status == StatusCode::UNAUTHORIZED {
            tokens.push_front(token);
            tokens.truncate(CAPACITY);
        }
    }
}

fn is_same(a: &HeaderValue, b: &HeaderValue) -> bool {
    tls::same_secret(a.as_bytes(), b.as_bytes())
}
