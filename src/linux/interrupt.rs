//! Cuts a blocking syscall short, from a kernel timer.
//!
//! A watching thread could be starved of CPU while the syscall runs on; a timer cannot.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;
use std::time::Duration;

use super::check;

/// Runs `call`, and signals this thread after `period`. The signal then repeats, because the
/// first may arrive before the syscall has begun.
pub fn after<T>(period: Duration, call: impl FnOnce() -> T) -> io::Result<T> {
    let _timer = Timer::start(period.max(Duration::from_micros(100)))?;
    Ok(call())
}

struct Timer(libc::timer_t);

extern "C" fn do_nothing(_: libc::c_int) {}

impl Timer {
    fn start(period: Duration) -> io::Result<Self> {
        let signal = libc::SIGRTMIN();
        let mut id = MaybeUninit::uninit();
        // SAFETY: these are plain C structs for which zero is valid, each pointer is to a live
        // local, and the handler does nothing. `id` is read only once `timer_create` has set it.
        unsafe {
            // No SA_RESTART: the kernel would begin the interrupted syscall again.
            let mut action: libc::sigaction = zeroed();
            action.sa_sigaction = do_nothing as extern "C" fn(libc::c_int) as usize;
            check(libc::sigaction(signal, &action, null_mut()))?;

            // A blocked signal is inherited across exec, and would never interrupt anything.
            let mut only: libc::sigset_t = zeroed();
            check(libc::sigaddset(&mut only, signal))?;
            check(libc::sigprocmask(libc::SIG_UNBLOCK, &only, null_mut()))?;

            let mut event: libc::sigevent = zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal;
            event.sigev_notify_thread_id = libc::gettid();
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, id.as_mut_ptr()))?;
            let timer = Self(id.assume_init());

            let mut times: libc::itimerspec = zeroed();
            times.it_value.tv_sec = period.as_secs() as _;
            times.it_value.tv_nsec = period.subsec_nanos() as _;
            // Slow enough that an emulated CPU gets work done between two signals.
            times.it_interval.tv_nsec = 5_000_000;
            check(libc::timer_settime(timer.0, 0, &times, null_mut()))?;
            Ok(timer)
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the id came from `timer_create`, and is deleted only here.
        unsafe { libc::timer_delete(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_read_that_would_block_for_ever_is_interrupted() {
        let (mut reader, _writer) = io::pipe().unwrap();
        let read = after(Duration::from_millis(1), || reader.read(&mut [0])).unwrap();
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::Interrupted);
    }
}
