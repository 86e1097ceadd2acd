#include <exception>

#include <kissfft/kissfft.hh>

extern "C" {
#include "backends/cpu/fft/kiss.h"
}

struct Kiss : kissfft<double> {
    using kissfft::kissfft;
};

Kiss *kiss_new(size_t length) {
    try {
        return new Kiss(length, false);
    } catch (const std::exception &) {
        return nullptr;
    }
}

void kiss_free(Kiss *plan) { delete plan; }

void kiss_transform(const Kiss *plan, const Pair *from, size_t stride, Pair *to) {
    plan->transform(reinterpret_cast<const Kiss::cpx_t *>(from), reinterpret_cast<Kiss::cpx_t *>(to), 0, 1, stride);
}
