// No context can capture yet, so none of these has anything to note.
#include "core/plan/capture.h"
#include "core/plan/plan.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
uint64_t capture_serial(const Scope *scope) { return 0; }
void capture_witness(Scope *scope, const Tensor *tensor) {}
void capture_keep_constant(Scope *scope, Tensor *tensor) {}
void capture_adopt(Scope *scope, Buffer *pending) {}
bool capture_owns(const Scope *scope, const Buffer *pending) { return false; }
bool capture_has_used(const Scope *scope, Storage *storage) { return false; }
void capture_record(Scope *scope, const Submission *submission) {}
int64_t capture_draw(Scope *scope) { return 0; }
void capture_grad_access(Scope *scope, Tensor *tensor, bool sets) {}
bool capture_follows(const Scope *scope, uint64_t sequence) { return false; }
void capture_discard(Capture *capture) {}
void plans_notify(uint64_t token) {}
void bk_plans_notify(uint64_t token) { plans_notify(token); }
