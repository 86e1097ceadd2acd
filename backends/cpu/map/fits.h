// The constants of the elementary functions in f32, which compiled loops and generated code share.
#pragma once

#define EXP_LIMIT_F32 110.0F    // past it, exp is 0 or infinite
#define MODEST_LOW_F32 (-87.0F) // down to it, exp is a normal number
#define MODEST_HIGH_F32 89.0F   // by which its power of two is infinite
#define LN2_HIGH_F32 0x1.62e4p-1F
#define LN2_LOW_F32 0x1.7f7d1cp-20F

// Polynomials are minimax fits, and start with the highest power.

// (exp(x) - 1 - x) / x^2 within log(2) / 2 of 0, for a relative error in exp of 2e-8.
#define EXP_TERMS 1.38888729e-3F, 8.36914015e-3F, 4.16671381e-2F, 0.166665056F, 0.499999981F

// The q of erf(x) = -expm1(-x * q(x)) on [0, 4], for a relative error in erf of 4e-8.
#define ERF_TERMS                                                                                                      \
    4.07036611e-5F, -3.80968577e-4F, 1.25165342e-3F, 2.05849085e-4F, -1.93218137e-2F, 0.102814446F, 0.636616491F,      \
        1.12837921F
