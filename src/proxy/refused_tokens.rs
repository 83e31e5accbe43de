//! The callers' tokens that the apiserver has last answered with 401. It closes a connection after each
//! request with such a token, so those must not share a connection with any other.

use std::{collections::VecDeque, sync::Mutex};

use http::{HeaderValue, StatusCode};

use crate::support::{sync::lock, tls};

const MAX_REFUSED_TOKENS: usize = 16;

/// The latest comes first.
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
            tokens.truncate(MAX_REFUSED_TOKENS);
        }
    }
}

fn is_same(a: &HeaderValue, b: &HeaderValue) -> bool {
    tls::same_secret(a.as_bytes(), b.as_bytes())
}
