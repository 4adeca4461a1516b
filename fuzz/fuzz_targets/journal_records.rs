//! Reads arbitrary bytes as the journal's files, in each format, and applies the records that come out.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| breakerd::fuzz_journal_records(bytes));
