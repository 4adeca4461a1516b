//! Reads arbitrary gRPC headers and trailers. breakerd relays gRPC's messages unread, and h2 parses the frames.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| breakerd::fuzz_grpc(bytes));
