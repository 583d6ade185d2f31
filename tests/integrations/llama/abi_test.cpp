// The plug-in's test of a ggml, against ggml's own source with one change each.
#include "integrations/llama/abi.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

namespace hostmoe::test {
namespace {

// Any function of the library stands for its ggml_graph_compute.
std::string obstacle_in(const std::string& misfit, const char* function = "ggml_init") {
  void* library = dlopen((HOSTMOE_MISFITS "/libmisfit_" + misfit + ".so").c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return "it did not load";
  return llama::bind_ggml(reinterpret_cast<llama::ComputeGraph>(dlsym(library, function)));
}

TEST(Abi, AGgmlThatHasOnlyAppendedToItsTensorsFits) { EXPECT_EQ(obstacle_in("longer_tensor"), ""); }

TEST(Abi, AMovedFieldOfATensorIsNoticed) {
  EXPECT_TRUE(obstacle_in("tensor").starts_with("this ggml lays out its tensors"));
}

TEST(Abi, AMovedParameterIsNoticed) {
  EXPECT_TRUE(obstacle_in("operation").starts_with("this ggml describes its operations"));
}

TEST(Abi, AMovedFieldOfAGraphIsNoticed) {
  EXPECT_TRUE(obstacle_in("graph").starts_with("this ggml lays out its graphs"));
}

TEST(Abi, AMovedFunctionOfABufferIsNoticed) {
  EXPECT_TRUE(obstacle_in("buffer", "ggml_backend_buffer_free").starts_with("this ggml lays out its buffers"));
}

TEST(Abi, AMissingFunctionIsNamed) {
  EXPECT_EQ(llama::bind_ggml(reinterpret_cast<llama::ComputeGraph>(dlsym(RTLD_DEFAULT, "puts"))),
            "this ggml has no ggml_are_same_shape");
}

}  // namespace
}  // namespace hostmoe::test
