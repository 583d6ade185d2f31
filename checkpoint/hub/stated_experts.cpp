#include "checkpoint/hub/stated_experts.hpp"

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {

Experts stated_experts(const HubFiles& files, const Dimensions& dimensions, int layer,
                       const std::shared_ptr<LayerStorage>& storage) {
  const HubConfig& config = files.config;
  Experts experts{config.experts_in(layer).value_or(0), config.hidden_size.value_or(0), dimensions.intermediate_size};
  if (experts.hidden_size == 0 || experts.intermediate_size == 0)
    throw bad_file("{} does not state the experts' sizes, and their weights are not there", config.file);
  check_range("the expert count", experts.count, 1, kMaxExperts);
  check_range("the experts' width", std::max(experts.hidden_size, experts.intermediate_size), 1, kMaxLayerWidth);
  // Scales for rows are really allocated below, and no real layer has a tenth as many rows.
  check_range("the rows of all experts",
              std::int64_t{experts.count} * (experts.hidden_size + experts.intermediate_size), 1, 1 << 26);

  const StatedEncoding stated = read_stated_encoding(files);
  const auto projection = [&](int rows, int columns) {
    StoredMatrix matrix{{kernels::block_encoding(stated.format), {rows}, columns}};
    if (std::optional<kernels::Scheme> scheme = stated.scheme) {
      if (scheme->group_columns == 0) scheme->group_columns = columns;
      matrix.encoding = kernels::plane_encoding(*scheme, columns);
    } else if (stated.format == Format::fp8 || stated.format == Format::int8) {
      matrix.product_scales.resize(rows);
    }
    return make_projection(std::vector(experts.count, matrix), {rows}, storage);
  };
  if (config.family == nullptr || Activation{config.family->activation}.gated())
    experts.gate = projection(experts.intermediate_size, experts.hidden_size);
  experts.up = projection(experts.intermediate_size, experts.hidden_size);
  experts.down = projection(experts.hidden_size, experts.intermediate_size);
  experts.router_weight_on_input = config.asks_for_weight_on_input;
  return experts;
}

}  // namespace hostmoe::checkpoint
