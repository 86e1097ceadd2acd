// The kinds of layer that take children.
#pragma once

#include "core/layers/layer.h"

typedef struct Container Container;

const Container *container_find(const char *kind); // null if there is none
Layer *container_new(Scope *scope, const Container *container, Attrs attrs);
