// Threads that share a model, and contexts with their own numbers of threads.
#include <dirent.h>
#include <pthread.h>
#include <sys/wait.h>

#include "tests/support/models.h"

enum { SIDE = 64, IMAGE = 3 * SIDE * SIDE, CALLERS = 4 };

typedef struct {
    bk_model *model;
    int threads; // 0 for no context
    float pixels[2 * IMAGE], expected[2 * CLASSES];
    bool right;
} Caller;

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (const struct dirent *task; tasks && (task = readdir(tasks));)
        count += task->d_name[0] != '.';
    if (tasks)
        closedir(tasks);
    return count;
}

// Alternates between one image and two.
static void *predict_often(void *argument) {
    Caller *caller = argument;
    bk_context *context = NULL;
    if (caller->threads) {
        must(bk_context_new(NULL, &context));
        must(bk_context_set(context, BK_MODE_THREADS, caller->threads));
    }
    caller->right = true;
    for (int i = 0; i < 12; i++) {
        const int64_t images = 1 + i % 2, bytes = images * (int64_t)sizeof(float);
        float scores[2 * CLASSES];
        must(bk_model_predict(context, caller->model, caller->pixels, bytes * IMAGE, scores, bytes * CLASSES));
        caller->right &= are_close(scores, caller->expected, (int)images * CLASSES);
    }
    bk_release(context);
    return NULL;
}

static void prepare(Client *client, Caller *callers, int count) {
    bk_layer *network = small_network(client);
    bk_model *model = through_onnx(client, network, random_images(client, 2, SIDE));
    for (int i = 0; i < count; i++) {
        bk_tensor *x = random_images(client, 2, SIDE);
        callers[i] = (Caller){model, i};
        read_floats(client, x, callers[i].pixels);
        evaluate(client, network, x, callers[i].expected);
    }
}

static void check_own_counts(Client *client) {
    static Caller caller;
    int64_t threads = -1;
    must(bk_context_get(client->context, BK_MODE_THREADS, &threads));
    TAP_CHECK(threads == 0);
    TAP_CHECK(fails(bk_context_set(client->context, BK_MODE_THREADS, -1), BK_ERROR_ARGUMENT, "from 1 to 256"));
    TAP_CHECK(fails(bk_context_set(client->context, BK_MODE_THREADS, 1LL << 32), BK_ERROR_ARGUMENT, "4294967296"));
    if (strcmp(bk_device_name(client->device), "cpu") != 0)
        return;
    must(bk_threads_set(1));
    prepare(client, &caller, 1);
    must(bk_threads_set(4));
    const int before = thread_count();
    caller.threads = 1;
    predict_often(&caller);
    tap_ok(caller.right && thread_count() == before, "a context with one thread starts no worker");
    caller.threads = 2;
    predict_often(&caller);
    // ThreadSanitizer starts a thread of its own along with the first.
    const int with_two = thread_count();
    tap_ok(caller.right && with_two > before, "with two, the same model is planned again, and starts one");
    caller.threads = 0;
    predict_often(&caller);
    tap_ok(caller.right && thread_count() == with_two + 2, "and without a count, it uses the whole pool");
}

static void check_sharing(Client *client) {
    static Caller callers[CALLERS];
    pthread_t threads[CALLERS];
    prepare(client, callers, CALLERS);
    for (int i = 0; i < CALLERS; i++)
        if (pthread_create(&threads[i], NULL, predict_often, &callers[i]))
            tap_abandon("cannot start a thread");
#if !defined(__SANITIZE_THREAD__) && !defined(__aarch64__) // there, a child of fork cannot start threads
    if (!strcmp(bk_device_name(client->device), "cpu")) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            predict_often(&callers[2]);
            _exit(!callers[2].right);
        }
        int status = 1;
        tap_ok(child > 0 && waitpid(child, &status, 0) == child && !status, "a child of fork runs a model in use");
    }
#endif
    bool right = true;
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(threads[i], NULL);
        right &= callers[i].right;
    }
    tap_ok(right, "threads with different counts share a model from its first run");
}

int main(void) {
    static void (*const checks[])(Client *) = {check_own_counts, check_sharing};
    return run_checks(checks, COUNT(checks));
}
