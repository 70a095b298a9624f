//! All the processes of a driven run: the server's, and the driver's.
//!
//! The monitor is a subreaper, so a process that loses its parent becomes its child, whatever it does
//! with sessions and groups. The driver has a session of its own, and all the others are the server's.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};

use super::child::{reap, sleep};
use crate::process;

/// How long the processes get between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// No signal tells of a grandchild that has become a child.
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Family {
    pub driver: Option<Pid>,
    pub driver_status: Option<i32>,
    /// Of the server's processes that have ended: the last one's status, their time, and the largest peak.
    pub server_status: i32,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
}

impl Family {
    pub fn new() -> anyhow::Result<Self> {
        ensure!(
            Path::new("/proc/thread-self/children").exists(),
            "--drive needs /proc, and a kernel with CONFIG_PROC_CHILDREN"
        );
        prctl::set_child_subreaper(true)?;
        Ok(Self::default())
    }

    fn is_servers(&self, child: Pid) -> bool {
        getsid(Some(child)).ok() != self.driver
    }

    fn heads(&self) -> Vec<Pid> {
        let mut children = process::children(Pid::this());
        children.retain(|&child| self.is_servers(child));
        children
    }

    pub fn has_server(&self) -> bool {
        !self.heads().is_empty()
    }

    pub fn server(&self) -> Vec<Pid> {
        process::with_descendants(self.heads())
    }

    pub fn server_bytes(&self) -> u64 {
        let processes = self.server().into_iter();
        processes.map(process::proportional_bytes).sum()
    }

    /// Takes in the children that have ended.
    pub fn reap(&mut self) -> nix::Result<()> {
        for child in process::children(Pid::this()) {
            let is_servers = self.is_servers(child);
            match reap(child, libc::WNOHANG | libc::__WALL)? {
                Some(ending) if is_servers => {
                    self.server_status = ending.wait_status;
                    self.cpu_seconds += ending.cpu_seconds;
                    self.peak_rss_bytes = self.peak_rss_bytes.max(ending.peak_rss_bytes);
                }
                Some(ending) if Some(child) == self.driver => {
                    self.driver_status = Some(ending.wait_status)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Ends every process. Only children are signalled: their numbers cannot pass to another process
    /// before they are reaped, and a server gets to stop its own workers.
    pub fn stop(&mut self) -> anyhow::Result<()> {
        let (start, mut asked, mut refusal) = (Instant::now(), Vec::new(), Ok(()));
        let mut untouchable = Vec::new();
        loop {
            self.reap()?;
            let mut children = process::children(Pid::this());
            children.retain(|child| !untouchable.contains(child));
            if children.is_empty() {
                return refusal;
            }
            for &child in &children {
                let is_late = start.elapsed() > GRACE;
                let signal = if is_late {
                    Signal::SIGKILL
                } else {
                    Signal::SIGTERM
                };
                if (is_late || !asked.contains(&child))
                    && let error @ Err(_) = kill(child, signal)
                {
                    refusal = error.with_context(|| format!("cannot stop process {child}"));
                    untouchable.push(child);
                }
            }
            asked = children;
            sleep(Signal::SIGCHLD, POLL);
        }
    }
}
