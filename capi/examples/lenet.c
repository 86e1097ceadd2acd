// Trains LeNet on Fashion-MNIST.  Usage: lenet [folder of IDX files] [epochs]
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h> // only to read the data, gzipped or not

#include <briki.h>

enum { BATCH = 100, PIXELS = 28 * 28, TRAIN = 60000, TEST = 10000 };

static bk_context *context;
static bk_device *device;

static void check(bk_error *error) {
    if (error) {
        fprintf(stderr, "lenet: %s\n", bk_error_message(error));
        exit(1);
    }
}

static void read_idx(const char *folder, const char *name, int header, unsigned char *data, int bytes) {
    char path[4096];
    gzFile file = NULL;
    for (int zipped = 0; zipped < 2 && !file; zipped++) {
        snprintf(path, sizeof path, "%s/%s%s", folder, name, zipped ? ".gz" : "");
        file = gzopen(path, "rb");
    }
    if (!file || gzread(file, data, header) != header || gzread(file, data, bytes) != bytes) {
        fprintf(stderr, "lenet: cannot read %s. Install dataset-fashion-mnist, or name a folder\n", path);
        exit(1);
    }
    gzclose(file);
}

static bk_attrs *attrs(const char *text) {
    bk_attrs *made;
    check(bk_attrs_new(text, &made));
    return made;
}

static bk_layer *make_lenet(void) {
    static const char *const layers[][2] = {{"conv", "in_channels=1 out_channels=16 kernel_size=5 padding=2"},
                                            {"batch_norm", "num_features=16"},
                                            {"relu"},
                                            {"max_pool", "kernel_size=2"},
                                            {"conv", "in_channels=16 out_channels=32 kernel_size=5"},
                                            {"batch_norm", "num_features=32"},
                                            {"relu"},
                                            {"max_pool", "kernel_size=2"},
                                            {"flatten", "start_dim=1"},
                                            {"linear", "in_features=800 out_features=128"},
                                            {"relu"},
                                            {"linear", "in_features=128 out_features=10"}};
    bk_layer *model, *layer;
    check(bk_layer_new(context, "sequential", NULL, &model));
    for (size_t i = 0; i < sizeof layers / sizeof *layers; i++) {
        bk_attrs *settings = attrs(layers[i][1]);
        check(bk_layer_new(context, layers[i][0], settings, &layer));
        check(bk_layer_add(model, NULL, layer));
        bk_release(layer), bk_release(settings);
    }
    check(bk_layer_to(context, model, device, 0));
    return model;
}

// One pass over the data, which trains if there is an optimizer. Gives the percentage of right answers.
static double run_epoch(bk_layer *model, bk_optimizer *adam, const unsigned char *images, const unsigned char *labels,
                        int count) {
    static float pixels[BATCH * PIXELS], scores[BATCH][10];
    int64_t classes[BATCH], right = 0;
    check(bk_layer_set_training(model, adam != NULL));
    check(bk_context_set(context, BK_MODE_GRAD, adam != NULL));
    for (int first = 0; first < count; first += BATCH) {
        for (int i = 0; i < BATCH * PIXELS; i++)
            pixels[i] = (float)images[first * PIXELS + i] / 255;
        for (int i = 0; i < BATCH; i++)
            classes[i] = labels[first + i];
        bk_tensor *x, *target, *y, *loss = NULL;
        check(bk_tensor_new(context, device, BK_F32, 4, (int64_t[]){BATCH, 1, 28, 28}, pixels, &x));
        check(bk_tensor_new(context, device, BK_I64, 1, (int64_t[]){BATCH}, classes, &target));
        check(bk_layer_forward(context, model, &x, 1, &y, 1));
        if (adam) {
            check(bk_call(context, "cross_entropy", (bk_tensor *[]){y, target}, 2, NULL, &loss, 1));
            check(bk_optimizer_zero_grad(context, adam));
            check(bk_backward(context, &loss, NULL, 1, 0));
            check(bk_optimizer_step(context, adam));
        }
        check(bk_tensor_read(context, y, scores, sizeof scores));
        for (int i = 0; i < BATCH; i++) {
            int best = 0;
            for (int k = 1; k < 10; k++)
                best = scores[i][k] > scores[i][best] ? k : best;
            right += best == classes[i];
        }
        bk_release(x), bk_release(target), bk_release(y), bk_release(loss);
    }
    return 100.0 * (double)right / count;
}

int main(int argc, char **argv) {
    static unsigned char images[TRAIN * PIXELS], labels[TRAIN], test_images[TEST * PIXELS], test_labels[TEST];
    const char *folder = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
    const long epochs = argc > 2 ? strtol(argv[2], NULL, 10) : 5;
    read_idx(folder, "train-images-idx3-ubyte", 16, images, sizeof images);
    read_idx(folder, "train-labels-idx1-ubyte", 8, labels, sizeof labels);
    read_idx(folder, "t10k-images-idx3-ubyte", 16, test_images, sizeof test_images);
    read_idx(folder, "t10k-labels-idx1-ubyte", 8, test_labels, sizeof test_labels);

    check(bk_context_new(NULL, &context));
    check(bk_random_set(context, 1, 0));
    check(bk_device_open("auto", &device));
    bk_layer *model = make_lenet();
    bk_optimizer *adam;
    check(bk_optimizer_from_layer(context, "adam", NULL, model, &adam));
    bk_attrs *changes = attrs(NULL);
    for (long epoch = 0; epoch < epochs; epoch++) {
        const double rate = 2e-3 * (double)(epochs - epoch) / (double)epochs;
        check(bk_attrs_set_floats(changes, "lr", &rate, 1));
        check(bk_optimizer_set(context, adam, -1, changes));
        printf("epoch %ld: training accuracy %.1f%%\n", epoch + 1, run_epoch(model, adam, images, labels, TRAIN));
    }
    printf("test accuracy %.1f%%\n", run_epoch(model, NULL, test_images, test_labels, TEST));
    bk_release(changes), bk_release(adam), bk_release(model), bk_release(device), bk_release(context);
    return 0;
}
