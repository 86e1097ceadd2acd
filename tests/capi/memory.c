// Memory stays flat over many steps, and over many input sizes.
#include <malloc.h>

#include "tests/support/trainer.h"

static int64_t bytes_held(const Client *client) {
    const struct mallinfo2 heap = mallinfo2();
    int64_t reserved = 0;
    must(bk_device_memory(client->device, NULL, NULL, &reserved));
    return reserved + (int64_t)(heap.uordblks + heap.hblkhd);
}

// The growth over `count` steps, whose image sizes are numbered from `first` in steps of `stride`.
static int64_t growth(const Trainer *trainer, bk_plan *plan, int count, int first, int stride) {
    Client *client = trainer->client;
    const int64_t before = bytes_held(client);
    const int mark = client->kept_count;
    for (int i = 0, size = first; i < count; i++, size += stride) {
        bk_tensor *batch[2];
        float loss = 0;
        make_batch(client, 2 + size * 17 % 40, 2 + (size / 40 + size % 40) % 25, batch);
        must(train(trainer, plan, batch, &loss));
        release_kept(client, mark);
    }
    return bytes_held(client) - before;
}

int main(void) {
#ifdef __SANITIZE_ADDRESS__
    tap_skip_all("the sanitizer replaces the heap that this measures");
#endif
    Client client = client_new();
    Trainer trainer = trainer_new(&client);
    bk_plan *plans[] = {NULL, plan_new(&client), plan_new(&client)};
    for (int i = 0; i < COUNT(plans); i++) {
        const char *mode = (const char *[]){"eager", "compiled", "deferred"}[i];
        const int steps = i == 1 ? 100000 : 10000;
        trainer.planning = i == 2 ? DEFERRED : STRICT;
        growth(&trainer, plans[i], 2500, 0, 0); // a GPU's driver grows its own tables for about this long
        const int64_t steady = growth(&trainer, plans[i], steps, 0, 0);
        tap_ok(steady < 2 * steps, "%d %s steps add %ld bytes", steps, mode, (long)steady);
        if (strcmp(bk_device_name(client.device), "cpu") != 0) {
            tap_skip("1000 sizes", "each would take a compilation or slow loops on this device");
            continue;
        }
        growth(&trainer, plans[i], 600, 0, 1); // fills the caches
        const int64_t varied = growth(&trainer, plans[i], 400, 600, 1);
        tap_ok(varied < 2 << 20, "%s: the last 400 of 1000 sizes add %ld bytes", mode, (long)varied);
    }
    release_kept(&client, 0);
    return tap_done();
}
