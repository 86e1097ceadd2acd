#include <briki.h>
#include <stdio.h>
int main(int argc, char **argv) {
    static float image[3 * 224 * 224], scores[1000], *best = scores; // normalised planes of red, green and blue
    if (argc != 2 || fread(image, sizeof image, 1, stdin) != 1)
        return fputs("usage: classify MODEL.onnx < IMAGE, of 3 x 224 x 224 floats\n", stderr), 2;
    bk_model *model;
    bk_error *error = bk_model_open(argv[1], "cpu", &model);
    if (error || (error = bk_model_predict(NULL, model, image, sizeof image, scores, sizeof scores)))
        return fprintf(stderr, "%s\n", bk_error_message(error)), 1;
    for (float *score = scores; score < scores + 1000; score++)
        best = *score > *best ? score : best;
    printf("class %td, score %g\n", best - scores, *best);
    bk_release(model);
}
