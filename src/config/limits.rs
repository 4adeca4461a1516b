//! How large a configuration may be. Past these, reading or running it could exhaust the memory or the stack.

use super::problem::Problem;

pub const FILE_BYTES: u64 = 8 << 20;
pub const ROUTES: usize = 10_000;
pub const UPSTREAMS: usize = 1_000;
/// Each route has a copy of those that cover it.
pub const HOLDS: usize = 100;
/// Routes are found, and their tree is freed, by recursion.
pub const PATH_SEGMENTS: usize = 32;
pub const ALL_PATH_SEGMENTS: usize = 100_000;
pub const VALUE_BYTES: usize = 8 << 10;
pub const LIST_ITEMS: usize = 1_000;
pub const DEPTH: usize = 10;
/// More than `[defaults]` has keys, with those of its rules, so a file with more is about to be refused.
pub const SETTINGS: usize = 70 + 5 * ANSWER_RULES;

/// The parser takes about a kilobyte for a table and 50 bytes for a token, before anything can be counted exactly.
/// Both leave room for [`ROUTES`] routes with every default written out.
const TABLES: usize = 150_000;
const TOKENS: usize = 2_750_000;

/// Estimates from above, in one pass and with no memory.
pub fn check_before_parsing(text: &str) -> Result<(), Problem> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_-/".contains(&byte);
    let (mut tables, mut tokens, mut previous) = (0, 0, b'\n');
    for (offset, byte) in text.bytes().enumerate() {
        let continues = is_word(byte) && is_word(previous) || byte == b' ' && previous == b' ';
        tables += usize::from(matches!(byte, b'[' | b'{' | b'.'));
        tokens += usize::from(!continues);
        previous = byte;
        if tables > TABLES || tokens > TOKENS {
            let message = format!("the file holds too much by this line: it has room for {ROUTES} routes");
            return Err(Problem::at_line_of(offset, message));
        }
    }
    Ok(())
}
pub const ANSWER_RULES: usize = 32;
pub const FIELDS_IN_LIST: usize = 8;
