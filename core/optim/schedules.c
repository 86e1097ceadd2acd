// Learning-rate schedules. Each changes the rate in force, so that several can act on one optimizer.
#include <math.h>

#include "core/optim/optimizer.h"

typedef struct {
    int64_t epoch;
    double initial, current;
} Progress;

static double step_rate(Attrs attrs, Progress at) {
    return at.epoch % attr_int(attrs, "step_size") ? at.current : at.current * attr_float(attrs, "gamma");
}

static double multi_step_rate(Attrs attrs, Progress at) {
    const Attr *milestones = attr_find(attrs, "milestones");
    int reached = 0;
    for (int i = 0; attr_given(attrs, "milestones") && i < milestones->count; i++)
        reached += milestones->ints[i] == at.epoch;
    return at.current * pow(attr_float(attrs, "gamma"), reached);
}

static double exponential_rate(Attrs attrs, Progress at) { return at.current * attr_float(attrs, "gamma"); }

static double cosine_rate(Attrs attrs, Progress at) {
    const int64_t length = attr_int(attrs, "T_max"), before = at.epoch - 1;
    const double lowest = attr_float(attrs, "eta_min"), angle = M_PI / (double)length;
    if (before % length == 0 && before / length % 2 == 1) // no ratio leads up from the bottom
        return at.current + (at.initial - lowest) * (1 - cos(angle)) / 2;
    return lowest + (at.current - lowest) * (1 + cos(angle * (double)at.epoch)) / (1 + cos(angle * (double)before));
}

static double linear_rate(Attrs attrs, Progress at) {
    const double start = attr_float(attrs, "start_factor"), rise = attr_float(attrs, "end_factor") - start;
    const int64_t length = attr_int(attrs, "total_iters");
    if (at.epoch == 0)
        return at.current * start;
    if (at.epoch > length)
        return at.current;
    return at.current * (1 + rise / ((double)length * start + (double)(at.epoch - 1) * rise));
}

static const struct {
    const char *name;
    double (*rate)(Attrs attrs, Progress at);
    const AttrSchema *schema;
    bool acts_at_start;
} schedules[] = {
    {"step", step_rate,
     SCHEMA({"step_size", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, {"gamma", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 0.1})},
    {"multi_step", multi_step_rate,
     SCHEMA({"milestones", ATTR_INTS, ATTR_OPTIONAL}, {"gamma", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 0.1}), true},
    {"exponential", exponential_rate, SCHEMA({"gamma", ATTR_FLOAT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE})},
    {"cosine", cosine_rate,
     SCHEMA({"T_max", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, {"eta_min", ATTR_FLOAT, ATTR_NOT_NEGATIVE})},
    {"linear", linear_rate,
     SCHEMA({"start_factor", ATTR_FLOAT, ATTR_POSITIVE, 1.0 / 3}, {"end_factor", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1},
            {"total_iters", ATTR_INT, ATTR_NOT_NEGATIVE, 5}),
     true},
};

double schedule_rate(Scope *scope, const char *kind, Attrs attrs, int64_t epoch, double initial, double current) {
    for (int i = 0; i < COUNT_OF(schedules); i++) {
        if (strcmp(schedules[i].name, kind) != 0)
            continue;
        Attr resolved[MAX_ATTRS];
        attrs = attrs_resolve(scope, schedules[i].schema, attrs, resolved);
        if (!REQUIRE(scope, epoch >= 0, BK_ERROR_ARGUMENT, "the epoch is %" PRId64 ", but counts from 0", epoch) ||
            (epoch == 0 && !schedules[i].acts_at_start))
            return current;
        return schedules[i].rate(attrs, (Progress){epoch, initial, current});
    }
    refuse(scope, BK_ERROR_ARGUMENT,
           "there is no such schedule: choose step, multi_step, exponential, cosine or linear");
    return current;
}
