//! The memory limits of the process's cgroup and of those above it, in either version of the interface.

use std::ffi::CString;

use crate::os::file;

/// A limit, and what counts against it and cannot be reclaimed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub bytes: u64,
    pub used: u64,
}

/// Names from the kernel's Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/memory.rst.
struct Version {
    controller: &'static str,
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` for the page cache.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        root: "/sys/fs/cgroup",
        limits: &["max", "high"],
        usage: "current",
        cache: ["active_file", "inactive_file"],
    },
    Version {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
        limits: &["limit_in_bytes"],
        usage: "usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

pub fn limits() -> Vec<Limit> {
    limits_from(|path| file::read_text(&CString::new(path).ok()?).ok())
}

fn limits_from(read: impl Fn(&str) -> Option<String>) -> Vec<Limit> {
    let mut limits = Vec::new();
    for line in read("/proc/self/cgroup").unwrap_or_default().lines() {
        let mut parts = line.splitn(3, ':').skip(1);
        let (controllers, path) = (parts.next().unwrap_or("?"), parts.next().unwrap_or(""));
        let is_ours = |it: &&Version| controllers.split(',').any(|name| name == it.controller);
        for version in VERSIONS.iter().filter(is_ours) {
            // In a container, the root may be what the path ends in.
            let folders = std::iter::successors(Some(path.trim_end_matches('/')), |it| {
                Some(it.rsplit_once('/')?.0)
            });
            limits.extend(folders.filter_map(|folder| version.limit_of(folder, &read)));
        }
    }
    limits
}

impl Version {
    fn limit_of(&self, folder: &str, read: impl Fn(&str) -> Option<String>) -> Option<Limit> {
        let text = |name| read(&format!("{}{folder}/memory.{name}", self.root));
        let number = |name| text(name)?.trim().parse::<u64>().ok();
        let bytes = self.limits.iter().copied().filter_map(number).min()?;
        let stat = text("stat").unwrap_or_default();
        let lines = stat.lines().filter_map(|line| line.split_once(' '));
        let cache = lines.filter(|it| self.cache.contains(&it.0));
        let cache = cache.filter_map(|it| it.1.parse::<u64>().ok()).sum();
        let used = number(self.usage)?.saturating_sub(cache);
        Some(Limit { bytes, used })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(files: &[(&str, &str)]) -> Vec<[u64; 2]> {
        let read = |path: &str| {
            Some(
                files
                    .iter()
                    .find(|it| path.replace("/sys/fs/cgroup", "") == it.0)?
                    .1
                    .into(),
            )
        };
        Vec::from_iter(limits_from(read).iter().map(|it| [it.bytes, it.used]))
    }

    #[test]
    fn a_service_is_bound_by_its_slice_too_and_the_cache_does_not_count() {
        let files = [
            ("/proc/self/cgroup", "0::/a.slice/b:c.service\n"),
            ("/a.slice/b:c.service/memory.max", "max\n"),
            ("/a.slice/b:c.service/memory.high", "500\n"),
            ("/a.slice/b:c.service/memory.current", "450\n"),
            (
                "/a.slice/b:c.service/memory.stat",
                "anon 300\ninactive_file 100\nactive_file 50\n",
            ),
            ("/a.slice/memory.max", "1000\n"),
            ("/a.slice/memory.current", "900\n"),
        ];
        assert_eq!(limits(&files), [[500, 300], [1000, 900]]);
    }

    #[test]
    fn a_container_has_its_own_group_for_the_root() {
        let files = [
            (
                "/proc/self/cgroup",
                "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n",
            ),
            ("/memory/memory.limit_in_bytes", "800\n"),
            ("/memory/memory.usage_in_bytes", "700\n"),
        ];
        assert_eq!(limits(&files), [[800, 700]]);
        assert!(limits(&[("/proc/self/cgroup", "0::/\n")]).is_empty());
    }
}
