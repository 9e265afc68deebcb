//! Commands on a terminal, through the API and through `kindling shell`.

use std::fs::File;
use std::io::{Read, Write};

use kindling_client::model::{Pty, RunCommand, TerminalSize};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::read_until;
use crate::harness::program::Running;
use crate::harness::{BARE, Daemon, drain, eventually, host};

#[tokio::test]
async fn a_terminal_has_a_size_an_owner_and_all_of_its_last_output() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let script = "test -O $(tty) && stty size </dev/tty; read; stty size; cat; seq 20000 >&2";
    let pty = Some(Pty::Sized(TerminalSize { cols: 100, rows: 30 }));
    let command = RunCommand { pty, user: Some("user".into()), ..RunCommand::shell(script) };
    let command = daemon.start(&id, &command).await.unwrap().id;
    let mut events = daemon.attach(&id, &command, 0).await.unwrap();
    read_until(&mut events, "30 100\r\n").await;
    daemon.resize(&id, &command, TerminalSize { cols: 61, rows: 7 }).await.unwrap();
    daemon.send_input(&id, &command, b"\r", false).await.unwrap();
    read_until(&mut events, "7 61\r\n").await;
    daemon.send_input(&id, &command, b"", true).await.unwrap();
    let (stdout, stderr, exit) = drain(&mut events).await.unwrap();
    assert!(
        stdout == (1..=20000).flat_map(|n| format!("{n}\r\n").into_bytes()).collect::<Vec<_>>()
    );
    assert_eq!((stderr.len(), exit.exit_code), (0, 0));
}

#[tokio::test]
async fn the_shell_follows_keys_and_the_window_and_restores_the_terminal() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    rustix::io::ioctl_fionbio(&keyboard, true).unwrap();
    let screen = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let resize = |ws_row| {
        tcsetwinsize(&keyboard, Winsize { ws_row, ws_col: 90, ws_xpixel: 0, ws_ypixel: 0 }).unwrap()
    };
    let is_cooked = || tcgetattr(&keyboard).unwrap().local_modes.contains(LocalModes::ICANON);
    let answers = async |keys: &str, words: &str| {
        (&keyboard).write_all(keys.as_bytes()).unwrap();
        let mut seen = Vec::new();
        eventually(true, async || {
            let _ = (&keyboard).read_to_end(&mut seen);
            String::from_utf8_lossy(&seen).contains(words)
        })
        .await;
    };
    resize(33);
    let _open = screen();
    let mut shell =
        Running(daemon.kindling(&["shell", &id]).stdin(screen()).stdout(screen()).spawn().unwrap());
    answers("", &format!("root@{id}:")).await;
    assert!(!is_cooked());
    answers("stty size\r", "33 90").await;
    resize(44);
    host::signal(shell.0.id(), Signal::WINCH);
    answers("until stty size | grep 44; do :; done\r", "44 90").await;
    answers("sh -c 'echo $((6 * 7))nd; exec sleep 1000'\r", "42nd").await;
    answers("\x03", "root@").await;
    answers("exit $?\r", "exit").await;
    assert_eq!(shell.0.wait().unwrap().code(), Some(130));
    assert!(is_cooked());
}
