// Compares threads that share one compiled model with as many processes that each have their own. Every one of them
// computes on a single thread. The two groups take turns, so that a change in the machine's speed meets both.
// Usage: throughput MODEL.onnx [workers] [seconds for each turn]
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <briki.h>

enum { THREADS, PROCESSES, GROUPS };
enum { TURNS = 7, MOST_WORKERS = 64, WARM_UP_RUNS = 3 };

// In memory that the processes share.
typedef struct {
    pthread_barrier_t barrier;
    double seconds, rates[GROUPS][TURNS][MOST_WORKERS];
} Race;

typedef struct {
    Race *race;
    bk_model *model;
    int group, number;
} Worker;

static pid_t children[MOST_WORKERS];

static void check(bk_error *error) {
    if (!error)
        return;
    fprintf(stderr, "throughput: %s\n", bk_error_message(error));
    for (int i = 0; i < MOST_WORKERS && children[i] > 0; i++)
        kill(children[i], SIGTERM);
    exit(1);
}

static void require(int condition, const char *message) {
    check(condition ? NULL : bk_error_new(BK_ERROR_ARGUMENT, message));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// For the model's first input, with each dynamic axis of size 1.
static bk_tensor *random_input(bk_context *context, const bk_model *model) {
    int32_t rank;
    int64_t shape[BK_MAX_RANK];
    bk_attrs *size;
    bk_tensor *input;
    check(bk_model_input(model, 0, NULL, NULL, &rank, shape, NULL));
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = shape[axis] < 0 ? 1 : shape[axis];
    check(bk_attrs_new(NULL, &size));
    check(bk_attrs_set_ints(size, "size", shape, rank));
    check(bk_call(context, "randn", NULL, 0, size, &input, 1));
    bk_release(size);
    return input;
}

static void *work(void *argument) {
    const Worker *worker = argument;
    Race *race = worker->race;
    bk_context *context;
    check(bk_context_new(NULL, &context));
    check(bk_context_set(context, BK_MODE_THREADS, 1));
    bk_tensor *input = random_input(context, worker->model), *output;
    check(bk_model_run(context, worker->model, &input, 1, &output, 1));
    for (int i = 0; i < WARM_UP_RUNS; i++)
        check(bk_model_run_into(context, worker->model, &input, 1, &output, 1));
    for (int turn = 0; turn < GROUPS * TURNS; turn++) {
        pthread_barrier_wait(&race->barrier);
        if (turn % GROUPS != worker->group)
            continue;
        const double start = now();
        int runs = 0;
        for (; !runs || now() < start + race->seconds; runs++)
            check(bk_model_run_into(context, worker->model, &input, 1, &output, 1));
        race->rates[worker->group][turn / GROUPS][worker->number] = runs / (now() - start);
    }
    pthread_barrier_wait(&race->barrier);
    bk_release(input), bk_release(output), bk_release(context);
    return NULL;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_rate(const Race *race, int group) {
    double totals[TURNS] = {0};
    for (int turn = 0; turn < TURNS; turn++)
        for (int i = 0; i < MOST_WORKERS; i++)
            totals[turn] += race->rates[group][turn][i];
    qsort(totals, TURNS, sizeof *totals, compare);
    return totals[TURNS / 2];
}

static Race *race_new(int workers, double seconds) {
    Race *race = mmap(NULL, sizeof *race, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    require(race != MAP_FAILED && !pthread_barrierattr_init(&shared) &&
                !pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) &&
                !pthread_barrier_init(&race->barrier, &shared, GROUPS * (unsigned)workers),
            "cannot share memory between processes");
    race->seconds = seconds;
    return race;
}

int main(int argc, char **argv) {
    const long count = argc > 2 ? strtol(argv[2], NULL, 10) : bk_threads_get() < 4 ? bk_threads_get() : 4;
    require(argc > 1 && count >= 1 && count <= MOST_WORKERS,
            "usage: throughput MODEL.onnx [1 to 64 workers] [seconds]");
    Race *race = race_new((int)count, argc > 3 ? strtod(argv[3], NULL) : 1);
    bk_model *model;
    for (int i = 0; i < count; i++) { // before the model is loaded, so that they share none of its memory
        children[i] = fork();
        require(children[i] >= 0, "cannot start a process");
        if (children[i] == 0) {
            check(bk_model_open(argv[1], "cpu", &model));
            work(&(Worker){race, model, PROCESSES, i});
            _exit(0);
        }
    }
    check(bk_model_open(argv[1], "cpu", &model));
    Worker workers[MOST_WORKERS];
    pthread_t threads[MOST_WORKERS];
    for (int i = 0; i < count; i++) {
        workers[i] = (Worker){race, model, THREADS, i};
        require(!pthread_create(&threads[i], NULL, work, &workers[i]), "cannot start a thread");
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    const double shared = median_rate(race, THREADS), apart = median_rate(race, PROCESSES);
    printf("%ld threads: %.1f runs a second\n%ld processes: %.1f runs a second\nthe threads reach %.1f%%\n", count,
           shared, count, apart, 100 * shared / apart);
    bk_release(model);
    return 0;
}
