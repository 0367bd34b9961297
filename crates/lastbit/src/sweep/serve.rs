//! The worker's side: jobs in, events out, a line of JSON each.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::rc::Rc;
use std::sync::mpsc;

use lastbit_core::{Error, Result};

use super::{helpers, process};
use crate::implementations::Spec;
use crate::job::{Context, Event, Host, Job};

struct Reporter<W> {
    host: Rc<dyn Host>,
    output: RefCell<W>,
    process: u32,
}

impl<W: Write> Reporter<W> {
    fn send(&self, event: &Event) {
        let line = serde_json::to_string(event).unwrap_or_default() + "\n";
        let _ = self.output.borrow_mut().write_all(line.as_bytes());
    }

    fn tell(&self, job: &Job, event: Event) {
        // Code under test forked, and the copy has come back here. Only the worker itself may go on.
        if std::process::id() != self.process {
            signal_hook::low_level::exit(0);
        }
        match &event {
            Event::Running { name, .. } => {
                process::forget_output();
                self.host.enter(file_of(job, name.as_deref()));
            }
            Event::Returned => {
                let imported = self.host.leave();
                if !imported.is_empty() {
                    self.send(&Event::Imported(helpers::digests(&imported)));
                }
                process::forget_output();
            }
            _ => {}
        }
        self.send(&event);
    }
}

/// The user's file whose code runs under this name. A framework runs the reference's.
fn file_of<'a>(job: &'a Job, name: Option<&str>) -> Option<&'a Path> {
    match job.implementations.iter().find(|named| Some(&named.name[..]) == name).map(|named| &named.spec) {
        Some(Spec::File { path, .. }) => Some(path),
        _ => job.reference.as_deref(),
    }
}

/// Serves until the input ends, which also ends a call that hangs: the supervisor is gone then.
pub fn serve(host: Rc<dyn Host>, input: impl Read + Send + 'static, output: impl Write + 'static) -> Result<()> {
    let (sender, jobs) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = BufReader::new(input).lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        process::kill_group(std::process::id());
        std::process::exit(0);
    });
    let reporter = Rc::new(Reporter { host, output: RefCell::new(output), process: std::process::id() });
    reporter.send(&Event::Ready);
    for line in jobs {
        let job: Rc<Job> = serde_json::from_str(&line).map_err(|cause| {
            Error::System(format!("the command and the Python package are of different versions: {cause}"))
        })?;
        let (teller, told) = (reporter.clone(), job.clone());
        let context = Context { host: Some(&*reporter.host), tell: Rc::new(move |event| teller.tell(&told, event)) };
        (context.tell)(
            job.run(&context)
                .map_or_else(|cause| Event::Failed(cause.to_string()), |record| Event::Done(Box::new(record))),
        );
    }
    Ok(())
}
