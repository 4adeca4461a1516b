//! Looks for each kind of field in an arbitrary request, and checks the values for card data.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| breakerd::fuzz_fields(bytes));
