#pragma once

/* Marks what the shared library exports; everything else in it is hidden. */
#define HOSTMOE_API __attribute__((visibility("default")))
