//! The node controller beside the stock one.

fn main() {}
