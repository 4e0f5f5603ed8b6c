//! Attaching rings to events.
//!
//! A ring has one writing CPU at a time. Either all its events are bound to the same CPU, or they all
//! follow one task and are not inherited. The checks here are what keeps that so.
#![allow(unsafe_code)]

use alloc::sync::Arc;

use super::{api::Mapping, handle::Handle, validate::check_same_clock};
use crate::abi::{AttrFlags, PAGE_SIZE};
use crate::platform::{Platform, masked};
use crate::{ErrorKind::Invalid, Result, ring::Buffer, sched::access::with_context};

/// What all the mappings of one ring share. It keeps the event open.
struct Attachment<P: Platform> {
    handle: Arc<Handle<P>>,
    buffer: Arc<Buffer>,
}

impl<P: Platform> Handle<P> {
    /// The ring that its records go to, if anyone still has that mapped.
    pub fn buffer(&self) -> Option<Arc<Buffer>> {
        self.output.lock().clone().filter(|buffer| buffer.is_mapped())
    }

    fn check_single_writer(&self) -> Result<()> {
        let many = self.event.cpu.is_none() && self.event.shared.inherits;
        Invalid.when(many, "an inherited event needs a ring for each CPU, so it must be bound to one")
    }

    /// Changes the output, which `owner` keeps alive.
    fn attach(&self, owner: &mut Option<Arc<Buffer>>, buffer: Option<Arc<Buffer>>) {
        let event = &self.event;
        let writer =
            event.cpu.and_then(|cpu| self.perf.cpu(cpu).ok()).map_or(&event.context, |cpu| &cpu.state.own);
        // SAFETY: the pointer changes where the writer is, so the old target is free afterwards. `owner` then
        // keeps the new one until the next change, or until the handle has removed every copy of the event.
        with_context::<P, _>(writer, |_| unsafe { event.shared.output.set(buffer.as_deref()) });
        *owner = buffer;
        // Pollers are enrolled with the old ring.
        masked::<P, _>(|irqs| event.shared.notifier.wake(irqs));
    }

    pub fn map_ring(self: Arc<Self>, data_pages: usize, overwrite: bool) -> Result<Mapping> {
        self.check_single_writer()?;
        let mut output = self.output.lock();
        if let Some(buffer) = output.clone()
            && let Some(attachment) = buffer.attachment.get().and_then(|shared| shared.upgrade())
        {
            // Dropping the attachment takes this lock.
            drop(output);
            let same_size = buffer.ring.memory().len() / PAGE_SIZE - 1 == data_pages;
            Invalid.when(!same_size, "the event already has a ring of another size")?;
            return Ok(Mapping { buffer, _attachment: attachment });
        }
        let buffer = Arc::new(Buffer::new(&self.event.attr, data_pages, overwrite)?);
        with_context::<P, _>(&self.event.context, |access| {
            let (on, context) = (access.irqs, access.context());
            // Any of the others may be parked.
            let most = context.mapped.len() + context.events.len() + 1;
            context.mapped.reserve(most)?;
            // SAFETY: the attachment below owns the buffer, and clears this pointer in the same way before
            // it lets go.
            unsafe { self.event.counter.page.set(Some(&buffer)) };
            access.cpu.fold(&self.event);
            access.context().follow_page::<P>(on, &self.event);
            Ok::<_, crate::Error>(())
        })?;
        let attachment: Arc<dyn Send + Sync> =
            Arc::new(Attachment { handle: self.clone(), buffer: buffer.clone() });
        buffer.attachment.call_once(|| Arc::downgrade(&attachment));
        self.attach(&mut output, Some(buffer.clone()));
        Ok(Mapping { buffer, _attachment: attachment })
    }

    pub fn redirect(&self, other: Option<&Self>) -> Result<()> {
        let buffer = other.map(|other| self.shared_buffer(other)).transpose()?;
        let mut output = self.output.lock();
        let mapped = with_context::<P, _>(&self.event.context, |access| {
            self.event.counter.page.get(access.irqs).is_some()
        });
        Invalid.when(mapped, "the event has a mapping of its own")?;
        self.attach(&mut output, buffer);
        Ok(())
    }

    fn shared_buffer(&self, other: &Self) -> Result<Arc<Buffer>> {
        let (own, theirs) = (&self.event, &other.event);
        Invalid.when(Arc::ptr_eq(own, theirs), "an event cannot be redirected to itself")?;
        Invalid.when(own.cpu != theirs.cpu, "events on different CPUs cannot share a ring")?;
        let apart = own.cpu.is_none() && !Arc::ptr_eq(&own.context, &theirs.context);
        Invalid.when(apart, "events of different tasks can share a ring only on one CPU")?;
        let opposed = (own.attr.flags ^ theirs.attr.flags).contains(AttrFlags::WRITE_BACKWARD);
        Invalid.when(opposed, "events that write in opposite directions cannot share a ring")?;
        check_same_clock(&own.attr, &theirs.attr)?;
        self.check_single_writer()?;
        other.buffer().ok_or_else(|| Invalid.because("the other event has no ring"))
    }
}

impl<P: Platform> Drop for Attachment<P> {
    fn drop(&mut self) {
        let (event, buffer) = (&self.handle.event, &self.buffer);
        let mut output = self.handle.output.lock();
        // A new mapping may have taken this one's place already.
        with_context::<P, _>(&event.context, |access| {
            if event.counter.page.get(access.irqs).is_some_and(|page| core::ptr::eq(page, &**buffer)) {
                event.counter.page.clear();
                access.context().mapped.set(event, false);
            }
        });
        if output.as_ref().is_some_and(|output| Arc::ptr_eq(output, buffer)) {
            self.handle.attach(&mut output, None);
        }
        // Events that were redirected here keep the memory, and write nothing more to it.
        buffer.ring.pause(true);
    }
}
