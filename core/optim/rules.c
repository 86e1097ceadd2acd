#include "core/optim/rules.h"

// Differences such as 1 - beta2 are taken in f64, as they lose most of their digits in f32.

static bool is_set(Attrs settings, const char *name) { return attr_float(settings, name) != 0; }

// Names `d`, the direction to descend.
static void write_direction(Attrs settings, bool decays, Text *text) {
    text_add(text, "d = %sg%s; ", attr_int(settings, "maximize") ? "-" : "", decays ? " + weight_decay * p" : "");
}

static void write_sgd(Scope *scope, Attrs settings, Update *update) {
    const bool momentum = is_set(settings, "momentum"), dampened = is_set(settings, "dampening");
    const bool nesterov = attr_int(settings, "nesterov");
    if (nesterov && (!momentum || dampened))
        refuse(scope, BK_ERROR_ARGUMENT, "nesterov needs a momentum and no dampening");
    Text *text = &update->statements;
    write_direction(settings, is_set(settings, "weight_decay"), text);
    if (!momentum) {
        text_add(text, "new_p = p - lr * d; ");
        return;
    }
    update->uses_moment[0] = true;
    update->uses_step = dampened; // the first gradient is not dampened
    text_add(text, "new_momentum_buffer = momentum * momentum_buffer + %sd; ",
             dampened ? "f64(step == 1 ? 1 : 1 - dampening) * " : "");
    text_add(text, "new_p = p - lr * %s; ", nesterov ? "(d + momentum * new_momentum_buffer)" : "new_momentum_buffer");
}

static void write_adam(Scope *scope, Attrs settings, Update *update) {
    const Attr *betas = attr_find(settings, "betas");
    if (betas->count != 2 || betas->floats[0] >= 1 || betas->floats[1] >= 1)
        refuse(scope, BK_ERROR_ARGUMENT, "betas must be two numbers, each at least 0 and less than 1");
    const bool decays = is_set(settings, "weight_decay"), decoupled = attr_int(settings, "decoupled_weight_decay");
    const bool amsgrad = attr_int(settings, "amsgrad");
    update->uses_step = update->uses_moment[0] = update->uses_moment[1] = true;
    update->uses_moment[2] = amsgrad;
    Text *text = &update->statements;
    write_direction(settings, decays && !decoupled, text);
    text_add(text, "new_exp_avg = exp_avg + f64(1 - beta1) * (d - exp_avg); "
                   "new_exp_avg_sq = beta2 * exp_avg_sq + f64(1 - beta2) * d * d; ");
    if (amsgrad)
        text_add(text, "new_max_exp_avg_sq = maximum(max_exp_avg_sq, new_exp_avg_sq); ");
    text_add(text, "spread = sqrt(new_%sexp_avg_sq) * f64(rsqrt(1 - pow(beta2, step))) + eps; ", amsgrad ? "max_" : "");
    text_add(text, "new_p = p%s - f64(lr / (1 - pow(beta1, step))) * (new_exp_avg / spread); ",
             decays && decoupled ? " * f64(1 - lr * weight_decay)" : "");
}

static void write_rmsprop(Scope *scope, Attrs settings, Update *update) {
    (void)scope;
    const bool momentum = is_set(settings, "momentum"), centered = attr_int(settings, "centered");
    update->uses_step = update->uses_moment[0] = true;
    update->uses_moment[1] = momentum;
    update->uses_moment[2] = centered;
    Text *text = &update->statements;
    write_direction(settings, is_set(settings, "weight_decay"), text);
    text_add(text, "new_square_avg = alpha * square_avg + f64(1 - alpha) * d * d; ");
    if (centered)
        text_add(text, "new_grad_avg = grad_avg + f64(1 - alpha) * (d - grad_avg); ");
    text_add(text, "move = d / (sqrt(new_square_avg%s) + eps); ", centered ? " - new_grad_avg * new_grad_avg" : "");
    if (momentum)
        text_add(text, "new_momentum_buffer = momentum * momentum_buffer + move; ");
    text_add(text, "new_p = p - lr * %s; ", momentum ? "new_momentum_buffer" : "move");
}

// clang-format off
#define AMOUNT(name, fallback) {name, ATTR_FLOAT, ATTR_NOT_NEGATIVE, fallback}
#define FLAG(name) {name, ATTR_FLAG}
#define BETAS {"betas", VALUE_FLOATS, 2, .floats = {0.9, 0.999}}

static const AttrSchema sgd_schema[] = {
    AMOUNT("lr", 1e-3), AMOUNT("momentum", 0), {"dampening", ATTR_FLOAT}, AMOUNT("weight_decay", 0), FLAG("nesterov"),
    FLAG("maximize"), {0}};
static const AttrSchema adam_schema[] = {
    AMOUNT("lr", 1e-3), {"betas", ATTR_FLOATS, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, AMOUNT("eps", 1e-8),
    AMOUNT("weight_decay", 0), FLAG("amsgrad"), FLAG("maximize"), FLAG("decoupled_weight_decay"), {0}};
static const AttrSchema rmsprop_schema[] = {
    AMOUNT("lr", 1e-2), AMOUNT("momentum", 0), AMOUNT("alpha", 0.99), AMOUNT("eps", 1e-8), FLAG("centered"),
    AMOUNT("weight_decay", 0), FLAG("maximize"), {0}};

static const Attr adam_defaults[] = {BETAS};
static const Attr adamw_defaults[] = {BETAS, {"weight_decay", VALUE_FLOATS, 1, .floats = {1e-2}},
                                      {"decoupled_weight_decay", VALUE_INTS, 1, .ints = {1}}};

#define RATE(name) {name, name}
#define ADAM_RULE(name, defaults) \
    {name, adam_schema, {defaults, COUNT_OF(defaults)}, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}, true, \
     {RATE("lr"), RATE("weight_decay"), RATE("eps"), {"beta1", "betas", 0}, {"beta2", "betas", 1}}, write_adam, 2}

static const Rule rules[] = {
    {"sgd", sgd_schema, {0}, {"momentum_buffer"}, false,
     {RATE("lr"), RATE("weight_decay"), RATE("momentum"), RATE("dampening")}, write_sgd},
    ADAM_RULE("adam", adam_defaults),
    ADAM_RULE("adamw", adamw_defaults),
    {"rmsprop", rmsprop_schema, {0}, {"square_avg", "momentum_buffer", "grad_avg"}, true,
     {RATE("lr"), RATE("weight_decay"), RATE("eps"), RATE("momentum"), RATE("alpha")}, write_rmsprop, 1},
};
// clang-format on

const Rule *rule_find(Scope *scope, const char *name) {
    for (int i = 0; i < COUNT_OF(rules); i++)
        if (strcmp(rules[i].name, name) == 0)
            return &rules[i];
    refuse(scope, BK_ERROR_ARGUMENT, "there is no optimizer \"%s\": choose sgd, adam, adamw or rmsprop", name);
    return NULL;
}

static void write_input(Text *text, const char *name, int position) {
    if (name)
        text_add(text, ", %s", name);
    else
        text_add(text, ", unused%d", position);
}

static void write_output(Text *text, const char *name, bool guarded) {
    if (guarded)
        text_add(text, "skip != 0 ? %s : ", name);
    text_add(text, "new_%s", name);
}

void rule_formula(const Rule *rule, const Update *update, bool guarded, Text *text) {
    text_add(text, "p, g, step, skip");
    for (int i = 0; i < MAX_MOMENTS; i++)
        write_input(text, rule->moments[i], FIRST_MOMENT_INPUT + i);
    for (int i = 0; i < MAX_RATES; i++)
        write_input(text, rule->rates[i].name, FIRST_RATE_INPUT + i);
    text_add(text, ": %s", text_chars(&update->statements));
    write_output(text, "p", guarded);
    for (int i = 0; i < MAX_MOMENTS; i++) {
        if (update->uses_moment[i]) {
            text_add(text, "; ");
            write_output(text, rule->moments[i], guarded);
        }
    }
    text->failed |= update->statements.failed;
}
