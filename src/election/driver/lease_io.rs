//! What the driver keeps for one Lease: its request in flight, its open calls, its file and its report.

use std::{collections::HashMap, time::Duration};

use futures::{
    FutureExt,
    future::{AbortHandle, BoxFuture, abortable},
};
use tokio::sync::watch;

use super::{
    lease_client::Performed,
    renewal_times::{Moment, Renewal, RenewalTimes},
    reporter::{Counters, Report, Reporter},
    restart_causes::{RestartCause, RestartCauses},
    term_file::TermFile,
};
use crate::{
    election::{
        elections::OpenCall,
        machine::{CallId, Elector, EndReason, Event, LeaseInput, StoredTerm, Timings},
    },
    k8s::lease::{LeaseAnswer, LeaseName},
};

pub(super) struct LeaseIo {
    pub(super) reporter: Reporter,
    /// `None` while a save has it.
    file: Option<TermFile>,
    request: Option<AbortHandle>,
    /// The controller's open calls. The flag is true for a write.
    calls: HashMap<CallId, (OpenCall, bool)>,
    calls_received: u64,
    renewal_times: RenewalTimes,
    restart_causes: RestartCauses,
    name: LeaseName,
}

type Work = BoxFuture<'static, Completed>;

pub(super) enum Completed {
    Request(Box<Performed>),
    Save(Box<TermFile>),
    /// A request was given up for a later one, or a file has been removed.
    Nothing,
}

impl LeaseIo {
    pub(super) fn new(
        lease: &LeaseName,
        timings: Timings,
        file: TermFile,
        counters: &Counters,
        restart_causes: RestartCauses,
    ) -> (Self, watch::Receiver<Report>) {
        let (reporter, report) = Reporter::new(lease, timings, counters);
        let io = Self {
            reporter,
            file: Some(file),
            request: None,
            calls: HashMap::new(),
            calls_received: 0,
            renewal_times: RenewalTimes::default(),
            restart_causes,
            name: lease.clone(),
        };
        (io, report)
    }

    pub(super) fn timings(&self) -> Timings {
        self.reporter.timings()
    }

    pub(super) fn begin_call(&mut self, mut call: OpenCall, now: Moment) -> LeaseInput {
        self.renewal_times.note_call(now);
        self.calls_received += 1;
        let (id, write) = (CallId(self.calls_received), call.write.take());
        self.calls.insert(id, (call, write.is_some()));
        LeaseInput::Call(id, write)
    }

    pub(super) fn answer(&mut self, id: CallId, answer: LeaseAnswer, now: Moment) {
        let Some((call, is_write)) = self.calls.remove(&id) else { return };
        if is_write && let Some(renewal) = as_renewal(&answer, now) {
            let cause = self.renewal_times.note_renewal(renewal);
            self.report(cause);
        }
        // An error means that the caller has gone.
        let _ = call.answer.send(answer);
    }

    pub(super) fn note_exit(&mut self, now: Moment) {
        let cause = self.renewal_times.note_exit(now);
        self.report(cause);
    }

    pub(super) fn excuse_pause(&mut self) {
        self.renewal_times.excuse_pause();
    }

    pub(super) fn note_performed(&mut self, performed: &Performed) {
        let Performed { result, response, took, is_write } = performed;
        let message = response.as_ref().and_then(|response| response.body["message"].as_str());
        self.report(message.and_then(RestartCause::of_error));
        if *is_write || result.is_err() {
            let is_slow = *is_write && self.timings().elector_timeout() < *took;
            let cause = self.renewal_times.note_request(is_slow.then_some(*took));
            self.report(cause);
        }
    }

    /// Call this before the reporter has the event.
    pub(super) fn note_event(&mut self, event: Event, elector: &Elector) {
        let end = elector.end_reason().filter(|_| matches!(event, Event::Resigned));
        if matches!(event, Event::Acquired { .. }) || end == Some(EndReason::Released) {
            self.excuse_pause();
        }
        if !self.reporter.is_recovering() || elector.election().is_recovery_off() {
            return;
        }
        match end {
            Some(EndReason::ControllerDisconnected) => {
                self.report(Some(RestartCause::ExitedInOutage));
            }
            Some(EndReason::Released) => self.restart_causes.note_release_in_outage(&self.name),
            _ => {}
        }
    }

    fn report(&self, cause: Option<RestartCause>) {
        if let Some(cause) = cause {
            self.restart_causes.add(&self.name, cause);
        }
    }

    pub(super) fn settle(&mut self, elector: &Elector) {
        self.reporter.publish(elector);
        self.reporter.log_changes(elector);
    }

    pub(super) fn send(
        &mut self,
        request: impl Future<Output = Performed> + Send + 'static,
    ) -> Work {
        self.abort_request();
        let (request, handle) = abortable(request);
        self.request = Some(handle);
        request
            .map(|result| result.map_or(Completed::Nothing, |it| Completed::Request(it.into())))
            .boxed()
    }

    /// Pass the file in the result to [`Self::end_save`].
    pub(super) fn begin_save(&mut self, term: StoredTerm) -> Work {
        let (file, limit) = (self.file.take(), self.timings().store_timeout());
        Box::pin(async move {
            // The machine asks for no save while one has the file.
            let Some(mut file) = file else { return Completed::Nothing };
            file.save(term, limit).await;
            Completed::Save(file.into())
        })
    }

    /// Returns whether the term is on disk.
    pub(super) fn end_save(&mut self, file: TermFile) -> bool {
        self.file.insert(file).is_saved()
    }

    /// Goes on with a save that was slow or has failed. Returns true once, when it has succeeded.
    pub(super) fn finish_late_save(&mut self) -> bool {
        let Some(file) = self.file.as_mut().filter(|file| !file.is_saved()) else { return false };
        file.keep_saving();
        file.is_saved()
    }

    /// The removal comes before any save for a later adoption, since one thread does both in order.
    pub(super) fn remove_file(mut self) -> Work {
        let limit = self.timings().store_timeout();
        let removal = self.file.take().map(|file| file.remove(limit));
        futures::future::OptionFuture::from(removal).map(|_| Completed::Nothing).boxed()
    }

    pub(super) fn abort_request(&mut self) {
        if let Some(request) = self.request.take() {
            request.abort();
        }
    }
}

/// `answer` is to a write. The result is `None` unless that has claimed or renewed the Lease.
fn as_renewal(answer: &LeaseAnswer, answered: Moment) -> Option<Renewal> {
    let spec = &answer.as_ref().ok()?.body["spec"];
    let lease_duration = Duration::from_secs(spec["leaseDurationSeconds"].as_u64()?);
    let holder = spec["holderIdentity"].as_str().filter(|holder| !holder.is_empty())?.to_owned();
    Some(Renewal { holder, lease_duration, answered })
}

impl Drop for LeaseIo {
    fn drop(&mut self) {
        self.abort_request();
    }
}
