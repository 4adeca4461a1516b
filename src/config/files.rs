//! Reads the configuration and the files that it names, and can tell later whether any of them has changed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::budget::Budget;
use super::limits::FILE_BYTES;
use super::problem::{ConfigError, line_at};

/// The files that were read to load one configuration, such as the TOML file and its certificates.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Each file has a hash of its contents, or `None` if it couldn't be read. Contents are compared because file
    /// events miss a Kubernetes ConfigMap's swap of a symbolic link.
    hashes: BTreeMap<PathBuf, Option<u64>>,
    pub budget: Budget,
}

impl PartialEq for Files {
    fn eq(&self, other: &Self) -> bool {
        self.hashes == other.hashes
    }
}

impl Files {
    /// Returns the same files with the hashes that they have now.
    pub fn read_again(&self) -> Self {
        Self { hashes: self.hashes.keys().map(|path| (path.clone(), hash_of_file(path))).collect(), ..*self }
    }

    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let contents = read(path, &mut self.budget);
        // A pipe can be read only once, so it is not watched.
        if path.is_file() || !path.exists() {
            let hash = contents.as_deref().map_or_else(|_| hash_of_file(path), hash_of);
            self.hashes.entry(path.to_owned()).or_insert(hash);
        }
        contents
    }

    pub(super) fn read_text(&mut self, path: &Path) -> Result<String, ConfigError> {
        let error = |line, message| ConfigError::new(path.display(), line, message);
        let bytes = self.read(path).map_err(|cause| error(None, format!("cannot be read: {cause}")))?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed || text.contains('\0') {
            let line = text.find([char::REPLACEMENT_CHARACTER, '\0']).map(|at| line_at(&text, at));
            return Err(error(line, "this is not UTF-8 text: save the file as UTF-8".to_owned()));
        }
        Ok(text.into_owned())
    }

    /// Reads a file as text. Bytes that aren't UTF-8 become U+FFFD, so the caller can explain what it expected.
    pub(super) fn read_lossy(&mut self, path: &Path) -> io::Result<String> {
        Ok(encoding_rs::UTF_8.decode(&self.read(path)?).0.into_owned())
    }
}

fn read(path: &Path, budget: &mut Budget) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is larger than {} MiB", FILE_BYTES >> 20));
    let file = std::fs::File::open(path)?;
    let size = Some(file.metadata()?.len()).filter(|&size| size <= FILE_BYTES).ok_or_else(too_large)? as usize;
    budget.allow_file(size).map_err(io::Error::other)?;
    // A pipe has no size, so the limit is checked again.
    let mut bytes = Vec::with_capacity(size);
    file.take(FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

fn hash_of_file(path: &Path) -> Option<u64> {
    hash_of(std::fs::File::open(path).ok()?.take(FILE_BYTES + 1))
}

/// Hashes contents a piece at a time, because a file that is watched may be too large for the memory that is free.
fn hash_of(mut contents: impl Read) -> Option<u64> {
    let (mut hasher, mut piece) = (DefaultHasher::new(), Vec::new());
    while contents.by_ref().take(64 << 10).read_to_end(&mut piece).ok()? > 0 {
        hasher.write(&piece);
        piece.clear();
    }
    Some(hasher.finish())
}
