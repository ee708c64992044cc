//! Releases of rdma-core, and which of them have a fix.

/// A release of rdma-core, such as 44.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Release {
    pub(crate) major: u32,
    /// Counts the releases of its stable branch.
    patch: u32,
}

impl Release {
    /// The real file is `libibverbs.so.1.<symbol version>.<major>.<patch>`.
    pub(crate) fn of_file(name: &str) -> Option<Self> {
        let mut numbers = name.strip_prefix("libibverbs.so.1.")?.split('.').skip(1);
        let major = numbers.next()?.parse().ok()?;
        Some(Self { major, patch: numbers.next().and_then(|it| it.parse().ok()).unwrap_or(0) })
    }

    /// Whether it has a fix that came in release `major`, and in each of the `backports`.
    pub(super) fn has_fix(self, major: u32, backports: &[(u32, u32)]) -> bool {
        let follows = |&(major, patch): &(u32, u32)| self.major == major && self.patch >= patch;
        self.major >= major || backports.iter().any(follows)
    }
}

#[cfg(test)]
mod tests {
    use super::Release;

    #[test]
    fn the_release_is_read_from_the_file_name() {
        let read = Release::of_file;
        assert_eq!(read("libibverbs.so.1.14.44.3"), Some(Release { major: 44, patch: 3 }));
        assert_eq!(read("libibverbs.so.1"), None);
    }

    #[test]
    fn a_backport_covers_only_its_own_branch() {
        let fixed = [(59, 2), (60, 0), (60, 1), (60, 2), (61, 0)]
            .map(|(major, patch)| Release { major, patch }.has_fix(61, &[(60, 1)]));
        assert_eq!(fixed, [false, false, true, true, true]);
    }
}
