// Streams and events. A context's streams share one queue, so a missing wait between two goes unseen.
#include "driver/api.h"
#include "driver/context.h"

Context& context_of(Stream* stream) {
  constexpr u64 LAST_DEFAULT_STREAM = 2;  // CU_STREAM_PER_THREAD
  return u64(stream) <= LAST_DEFAULT_STREAM ? current_context() : *stream->context;
}

namespace {

struct Event {
  Context* context;
};

void cuStreamCreate(Stream** stream, u32) { *stream = new Stream{&current_context()}; }
API(CONTEXT, cuStreamCreate);

void cuStreamDestroy(Stream* stream) { delete stream; }
API(NO_CONTEXT, cuStreamDestroy);

void cuStreamSynchronize(Stream* stream) { context_of(stream).finish_work(); }
API(CONTEXT, cuStreamSynchronize);

void cuStreamWaitEvent(Stream* stream, Event* event, u32) {
  if (event->context != &context_of(stream)) event->context->finish_work();
}
API(CONTEXT, cuStreamWaitEvent);

void cuEventCreate(Event** event, u32) { *event = new Event{&current_context()}; }
API(CONTEXT, cuEventCreate);

void cuEventDestroy(Event* event) { delete event; }
API(NO_CONTEXT, cuEventDestroy);

void cuEventRecord(Event* event, Stream* stream) {
  require(event->context == &context_of(stream), INVALID_HANDLE, "the event is not of the stream's context");
}
API(CONTEXT, cuEventRecord);

void cuEventQuery(Event* event) { event->context->finish_work(); }
API(CONTEXT, cuEventQuery);

void cuEventSynchronize(Event* event) { event->context->finish_work(); }
API(CONTEXT, cuEventSynchronize);

}  // namespace
