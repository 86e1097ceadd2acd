// Reading an einsum's equation.
#include "core/ops/einsum.h"

// One operand's part of the text.
typedef struct {
    int8_t letters[MAX_RANK];
    int count;
    int ellipsis; // how many letters come before it, or -1
} Word;

static int label_of(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' : letter >= 'a' && letter <= 'z' ? letter - 'a' + 26 : -1;
}

static char letter_of(int label) { return (char)(label < 26 ? 'A' + label : 'a' + label - 26); }

// Reads up to a comma, an arrow or the end.
static Word read_word(Scope *scope, const char *text, const char **at) {
    Word word = {.ellipsis = -1};
    for (; !scope->error && **at && **at != ',' && strncmp(*at, "->", 2) != 0; ++*at) {
        if (**at == ' ')
            continue;
        if (word.ellipsis < 0 && strncmp(*at, "...", 3) == 0) {
            word.ellipsis = word.count;
            *at += 2;
        } else if (REQUIRE(scope, label_of(**at) >= 0, BK_ERROR_ARGUMENT,
                           "character %d of \"%s\" is neither a letter nor an operand's one ellipsis.",
                           (int)(*at - text), text) &&
                   REQUIRE(scope, word.count < MAX_RANK, BK_ERROR_SHAPE, "\"%s\" gives a tensor more than %d axes.",
                           text, MAX_RANK)) {
            word.letters[word.count++] = (int8_t)label_of(**at);
        }
    }
    return word;
}

static Subscripts spell_out(const Word *word, int ellipsis_axes) {
    Subscripts axes = {0};
    for (int i = 0; i <= word->count; i++) {
        for (int left = i == word->ellipsis ? ellipsis_axes : 0; left > 0; left--)
            axes.labels[axes.count++] = (int8_t)(LABEL_COUNT - left);
        if (i < word->count)
            axes.labels[axes.count++] = word->letters[i];
    }
    return axes;
}

// The ellipsis, and then the letters that are used once, in order.
static Word implied_output(Scope *scope, const char *text, const int *uses) {
    Word word = {0};
    for (int label = 0; label < LETTER_LABELS; label++)
        if (uses[label] == 1 && REQUIRE(scope, word.count < MAX_RANK, BK_ERROR_SHAPE,
                                        "\"%s\" gives a result of more than %d axes.", text, MAX_RANK))
            word.letters[word.count++] = (int8_t)label;
    return word;
}

static Word stated_output(Scope *scope, const char *text, const char *at, const int *uses) {
    const Word word = read_word(scope, text, &at);
    REQUIRE(scope, !*at, BK_ERROR_ARGUMENT, "\"%s\" has more than one output.", text);
    bool seen[LETTER_LABELS] = {0};
    for (int i = 0; i < word.count; i++) {
        const int label = (uint8_t)word.letters[i];
        REQUIRE(scope, uses[label] && !seen[label], BK_ERROR_ARGUMENT, "the output of \"%s\" has '%c'%s.", text,
                letter_of(label), uses[label] ? " twice" : ", which no operand has");
        seen[label] = true;
    }
    return word;
}

bool equation_parse(Scope *scope, const char *text, const int *ranks, int count, Equation *equation) {
    int words = 1, widest_ellipsis = 0, uses[LETTER_LABELS] = {0};
    for (const char *at = text; *at && strncmp(at, "->", 2) != 0; at++)
        words += *at == ',';
    REQUIRE(scope, words == count, BK_ERROR_ARGUMENT, "\"%s\" is for %d operands, but %d were given.", text, words,
            count);
    REQUIRE(scope, count <= MAX_OPERANDS_OF_EINSUM, BK_ERROR_ARGUMENT, "takes at most %d operands, not %d.",
            MAX_OPERANDS_OF_EINSUM, count);
    const char *at = text;
    for (int i = 0; i < count && !scope->error; i++) {
        at += i > 0;
        const Word word = read_word(scope, text, &at);
        const int spare = ranks[i] - word.count;
        if (!REQUIRE(scope, spare == 0 || (spare > 0 && word.ellipsis >= 0), BK_ERROR_SHAPE,
                     "\"%s\" names %d axes of operand %d, which has %d.", text, word.count, i, ranks[i]))
            return false;
        equation->inputs[i] = spell_out(&word, spare);
        widest_ellipsis = MAX(widest_ellipsis, spare);
        for (int k = 0; k < word.count; k++)
            uses[word.letters[k]]++;
    }
    if (scope->error)
        return false;
    const Word output = *at ? stated_output(scope, text, at + 2, uses) : implied_output(scope, text, uses);
    if (!REQUIRE(scope, output.ellipsis < 0 || output.count + widest_ellipsis <= MAX_RANK, BK_ERROR_SHAPE,
                 "\"%s\" gives a result of more than %d axes.", text, MAX_RANK))
        return false;
    equation->output = spell_out(&output, widest_ellipsis);
    return true;
}
