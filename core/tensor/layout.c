#include "core/tensor/layout.h"

static Layout layout_from(int64_t channels, int64_t pixels) {
    return channels > 1 && pixels > 1 ? (Layout){channels, pixels} : (Layout){0};
}

Layout order_layout(Order order, int rank, const int64_t *shape) {
    return order == CHANNELS_LAST && rank > 2 ? layout_from(shape[1], shape_product(shape + 2, rank - 2)) : (Layout){0};
}

// A logical offset has three digits: outer, channel and pixel. A view has strides in a channels-last buffer if
// walking it never carries from one digit into the next.
bool place_in_layout(const Tensor *tensor, Layout layout, Placement *place) {
    place->offset = tensor->offset;
    memcpy(place->strides, tensor->strides, sizeof place->strides);
    if (layout_is_plain(layout) || element_count(tensor) == 0)
        return true;
    const int64_t block = layout.channels * layout.pixels;
    int64_t channel[2], pixel[2]; // the lowest and the highest reached
    channel[0] = channel[1] = tensor->offset % block / layout.pixels;
    pixel[0] = pixel[1] = tensor->offset % layout.pixels;
    place->offset = tensor->offset / block * block + pixel[0] * layout.channels + channel[0];
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t stride = tensor->strides[axis], steps = tensor->shape[axis] - 1;
        const int64_t channel_step = stride % block / layout.pixels, pixel_step = stride % layout.pixels;
        channel[stride > 0] += channel_step * steps;
        pixel[stride > 0] += pixel_step * steps;
        place->strides[axis] = stride / block * block + pixel_step * layout.channels + channel_step;
    }
    return channel[0] >= 0 && channel[1] < layout.channels && pixel[0] >= 0 && pixel[1] < layout.pixels;
}

// False if the view has no strides in its buffer.
static bool peek(const Tensor *tensor, Placement *place) {
    if (!tensor->storage)
        return false;
    Buffer *buffer = storage_buffer(tensor->storage);
    const Layout layout = buffer->layout;
    release(buffer);
    return place_in_layout(tensor, layout, place);
}

Layout layout_of(const Tensor *tensor) {
    Placement place;
    if (tensor->rank < 2 || !peek(tensor, &place))
        return (Layout){0};
    // From the last axis back: a run of pixel axes, then a run of channel axes that are all faster than those.
    int64_t channels = 1, pixels = 1, fastest_pixel = 0, previous = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        const int64_t stride = llabs(place.strides[axis]), extent = tensor->shape[axis];
        if (extent == 1)
            continue;
        if (!stride)
            break;
        fastest_pixel = fastest_pixel ? fastest_pixel : stride;
        if (stride < fastest_pixel)
            channels *= extent;
        else if (channels == 1 && stride >= previous)
            pixels *= extent;
        else
            break;
        previous = stride;
    }
    return layout_from(channels, pixels);
}

Order order_of(const Tensor *tensor) {
    const Layout layout = layout_of(tensor);
    const bool last = tensor->rank > 2 && !layout_is_plain(layout) && layout.channels == tensor->shape[1];
    return last ? CHANNELS_LAST : ROW_MAJOR;
}

void stride_reach(int rank, const int64_t *shape, const int64_t *strides, int64_t *low, int64_t *high) {
    *low = *high = 0;
    for (int axis = 0; axis < rank; axis++)
        *(strides[axis] < 0 ? low : high) += strides[axis] * (shape[axis] - 1);
}
