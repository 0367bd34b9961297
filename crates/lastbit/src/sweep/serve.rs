//! The worker's side: jobs in, events out, a line of JSON each.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::rc::Rc;
use std::sync::mpsc;

use lastbit_core::{Error, Result};

use crate::job::{Context, Event, Host, Job};

/// Serves until the input ends, which also ends a call that hangs: the supervisor is gone then.
pub fn serve(host: &dyn Host, input: impl Read + Send + 'static, output: impl Write + 'static) -> Result<()> {
    let (sender, jobs) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = BufReader::new(input).lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        super::process::kill_group(std::process::id());
        std::process::exit(0);
    });
    let output = RefCell::new(output);
    let tell = move |event: Event| {
        let line = serde_json::to_string(&event).unwrap_or_default() + "\n";
        let _ = output.borrow_mut().write_all(line.as_bytes());
    };
    let context = Context { host: Some(host), tell: Rc::new(tell) };
    (context.tell)(Event::Ready);
    for line in jobs {
        let job: Job = serde_json::from_str(&line)
            .map_err(|cause| Error(format!("the command and the Python package are of different versions: {cause}")))?;
        (context.tell)(Event::Done(Box::new(job.run(&context))));
    }
    Ok(())
}
