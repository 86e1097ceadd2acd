// Fails each allocation of a first training step, a save and a load in turn. Each try runs in a child, so that every
// cache starts cold.
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/trainer.h"

enum { HANDLED = 20, NEVER_REACHED = 21 };

static atomic_long allocations, first_failure, last_failure;

static bool refuses(void) {
    const long number = ++allocations;
    const bool refused = number >= first_failure && number <= last_failure;
    if (refused)
        errno = ENOMEM;
    return refused;
}

#define REFUSING(type, name, parameters, arguments, refusal)                                                           \
    __attribute__((visibility("default"), no_sanitize("address", "undefined"))) type name parameters {                 \
        static type(*next) parameters;                                                                                 \
        if (!next)                                                                                                     \
            *(void **)&next = dlsym(RTLD_NEXT, #name);                                                                 \
        return last_failure && refuses() ? refusal : next arguments;                                                   \
    }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
REFUSING(void *, malloc, (size_t bytes), (bytes), NULL)
REFUSING(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL)
REFUSING(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
REFUSING(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL)
REFUSING(int, posix_memalign, (void **memory, size_t alignment, size_t bytes), (memory, alignment, bytes), ENOMEM)
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

typedef struct {
    Trainer trainer;
    bk_plan *plan;
    bk_tensor *batch[2];
    bk_dict *state;
    char path[32];
} Subject;

typedef bk_error *Action(const Subject *subject);

static bk_error *step(const Subject *subject, bk_plan *plan) {
    float loss = NAN;
    bk_error *error = train(&subject->trainer, plan, subject->batch, &loss);
    return error || isfinite(loss) ? error : bk_error_new(BK_ERROR_CALLBACK, "the loss is not finite");
}

static bk_error *eager_step(const Subject *subject) { return step(subject, NULL); }
static bk_error *compiled_step(const Subject *subject) { return step(subject, subject->plan); }

static bk_error *load(const Subject *subject) {
    const Client *client = subject->trainer.client;
    bk_dict *loaded = NULL;
    bk_error *error = bk_dict_load(client->context, client->device, subject->path, &loaded);
    error = error ? error : bk_dict_assign(client->context, subject->state, loaded, 1);
    bk_release(loaded);
    return error;
}

// Whether or not it works, the file must stay whole.
static bk_error *save(const Subject *subject) {
    bk_error *error = bk_dict_save(subject->trainer.client->context, subject->state, subject->path);
    last_failure = 0;
    must(load(subject));
    return error;
}

// The action fails for want of memory or does without. Then the next one works, and no tensor is left behind.
static int attempt(Action *action, const Subject *subject, long first, long last) {
    const Trainer *trainer = &subject->trainer;
    alarm(60);
    first_failure = first;
    last_failure = last;
    bk_error *error = action(subject);
    last_failure = 0;
    if (allocations < first)
        return error ? 1 : NEVER_REACHED;
    if ((error && !fails(error, BK_ERROR_MEMORY, "")) || !fails(action(subject), 0, ""))
        return 1;
    release_kept(trainer->client, 0);
    if (bytes_in_use(trainer->client) == 0)
        return HANDLED;
    TAP_NOTE("%ld bytes of tensors leaked", (long)bytes_in_use(trainer->client));
    return 1;
}

static void sweep(const char *name, Action *action, const Subject *subject, bool lasting) {
    int status = 0, faults = 0;
    long number = 1;
    for (; faults < 5; number++) {
        const pid_t child = fork();
        if (child == 0) {
            status = attempt(action, subject, number, lasting ? 1000000000 : number);
            fflush(stdout);
            _exit(status);
        }
        if (child < 0 || waitpid(child, &status, 0) != child)
            tap_abandon("cannot start a child");
        if (WIFEXITED(status) && WEXITSTATUS(status) == NEVER_REACHED)
            break;
        if (!WIFEXITED(status) || WEXITSTATUS(status) != HANDLED) {
            TAP_NOTE("failing allocation %ld gave the wait status %#x", number, status);
            fflush(stdout);
            faults++;
        }
    }
    tap_ok(!faults && number > 20, "%s: %ld allocations fail %s", name, number - 1, lasting ? "from then on" : "alone");
}

int main(void) {
    Client client = client_new();
    if (!strncmp(bk_device_name(client.device), "cuda", 4))
        tap_skip_all("CUDA does not survive fork");
    Subject subject = {trainer_new(&client), .path = "/tmp/briki-test-XXXXXX"};
    make_batch(&client, 6, 6, subject.batch);
    must(bk_plan_new(&subject.plan));
    keep(&client, subject.plan);
    must(bk_layer_state(subject.trainer.network, BK_PARAMETERS | BK_BUFFERS, &subject.state));
    close(mkstemp(subject.path));
    must(bk_dict_save(client.context, keep(&client, subject.state), subject.path));
    for (int lasting = 0; lasting < 2; lasting++) {
        sweep("an eager step", eager_step, &subject, lasting);
        sweep("a compiled step", compiled_step, &subject, lasting);
        sweep("a save", save, &subject, lasting);
        sweep("a load", load, &subject, lasting);
    }
    unlink(subject.path);
    release_kept(&client, 0);
    return tap_done();
}
