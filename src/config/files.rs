//! Reads the configuration and the files that it names, and can tell later whether any of them has changed.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::limits::FILE_BYTES;
use super::problem::{ConfigError, line_at};

/// The files that were read, each with a hash of its contents, or `None` if it couldn't be read.
///
/// Contents are compared because file events miss a Kubernetes ConfigMap's swap of a symbolic link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files(BTreeMap<PathBuf, Option<u64>>);

impl Files {
    /// Returns the same files with the hashes that they have now.
    pub fn read_again(&self) -> Self {
        Self(self.0.keys().map(|path| (path.clone(), fingerprint(&read(path)))).collect())
    }

    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let contents = read(path);
        // A pipe can be read only once, so it is not watched.
        if path.is_file() || !path.exists() {
            self.0.entry(path.to_owned()).or_insert(fingerprint(&contents));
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

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

fn fingerprint(contents: &io::Result<Vec<u8>>) -> Option<u64> {
    contents.as_deref().ok().map(|bytes| BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes))
}
