// usage: app MODEL.onnx CHECKPOINT.pth DEVICE < IMAGE. Prints the best class and its score.
#include <briki.h>

#include <algorithm>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

// Names that Briki has inside, from zlib, protobuf-c and its own code. A program must be free to define them.
#ifndef BRIKI_IS_SHARED
extern "C" {
unsigned long crc32() { return 0; }
void *protobuf_c_message_unpack() { return nullptr; }
}
#endif
extern "C" void release() { std::terminate(); }

template <typename T> static std::shared_ptr<T> own(T *handle) { return std::shared_ptr<T>(handle, bk_release); }

static void check(bk_error *error) {
    if (error)
        throw std::runtime_error(bk_error_message(own(error).get()));
}

int main(int, char **argv) try {
    bk_context *context;
    bk_device *device;
    bk_dict *checkpoint;
    check(bk_context_new(nullptr, &context));
    check(bk_device_open(argv[3], &device));
    check(bk_dict_load(own(context).get(), own(device).get(), argv[2], &checkpoint));
    bk_release(checkpoint);

    std::vector<float> image(3 * 224 * 224), scores(1000);
    std::cin.read(reinterpret_cast<char *>(image.data()), image.size() * sizeof(float));
    bk_model *model;
    check(bk_model_open(argv[1], argv[3], &model));
    check(bk_model_predict(nullptr, own(model).get(), image.data(), image.size() * sizeof(float), scores.data(),
                           scores.size() * sizeof(float)));
    const auto best = std::max_element(scores.begin(), scores.end());
    std::cout << "class " << best - scores.begin() << ", score " << *best << '\n';
} catch (const std::exception &error) {
    std::cout << "error: " << error.what() << '\n';
}
