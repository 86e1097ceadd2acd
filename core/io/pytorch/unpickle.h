// Follows a pickle's instructions. A call only notes the class's name and the arguments.
#pragma once

#include "core/io/pytorch/pickled.h"
#include "core/io/stream.h"

// Gives the value of a persistent id, which is how a pickle refers to something that is stored outside it.
typedef Pickled *PersistentLoader(void *user, Pickled *id);

// Reads one pickle of protocol 1 to 5, and leaves the stream just after it.
Pickled *unpickle(PickleHeap *heap, Stream *stream, PersistentLoader *load_persistent, void *user);
