//! Finds the default of `max_memory`, which is the container's limit.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::policy::memory::USUAL_MAX_MEMORY;

pub const LEAST_MEMORY: usize = 48 << 20;
/// cgroup v1 writes "no limit" as a huge number.
const NO_LIMIT: usize = 1 << 60;

pub fn default_max_memory() -> usize {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_process = getrlimit(Resource::Data).current.and_then(|bytes| bytes.try_into().ok());
    let limit = cgroup_limit(&memberships, Path::new("/sys/fs/cgroup")).into_iter().chain(of_process).min();
    limit.map_or(USUAL_MAX_MEMORY, |limit| limit.max(LEAST_MEMORY) >> 20 << 20)
}

/// Returns the lowest limit of the process's cgroup and its ancestors. All are tried, because a container sees
/// its own group either under its full name or as the root.
fn cgroup_limit(memberships: &str, root: &Path) -> Option<usize> {
    let groups = memberships.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((root.to_owned(), group, "memory.max")),
        ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files =
        groups.flat_map(|(root, group, name)| Path::new(group).ancestors().map(move |up| root.join(up).join(name)));
    let limits = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.filter(|&bytes| bytes < NO_LIMIT).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(memberships: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        cgroup_limit(memberships, root.path())
    }

    #[test]
    fn the_limit_is_found_under_both_versions_of_cgroups() {
        assert_eq!(limit("0::/\n", &[("memory.max", "1000\n")]), Some(1000));
        assert_eq!(
            limit("0::/pod/own\n", &[("pod/memory.max", "1000\n"), ("pod/own/memory.max", "max\n")]),
            Some(1000)
        );
        assert_eq!(limit("4:memory:/docker/id\n0::/\n", &[("memory/memory.limit_in_bytes", "1000\n")]), Some(1000));
        assert_eq!(limit("4:memory:/\n", &[("memory/memory.limit_in_bytes", "9223372036854771712\n")]), None);
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
    }
}
