// Does the work of Layer::write_experts, on the workers that hold the rows.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu_backend/moe/export/matrix_writer.hpp"
#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::moe {

class CopyJob final : public runtime::Job {
 public:
  // Throws Error if any of the copies cannot be made. It runs once.
  CopyJob(StoreHost& host, const LayerWeights& weights, std::span<const MatrixCopy> copies, bool background = true);

 private:
  struct Band {
    const MatrixWriter* writer;
    topology::RowRange rows;
  };

  [[nodiscard]] const char* name() const override { return "write experts"; }
  bool next_phase(runtime::Phase& phase) override;
  void run_tile(runtime::TileId id) override;
  void on_end(const std::exception_ptr& /*error*/) noexcept override { view_.reset(); }

  std::span<const topology::Partition> partitions_;
  int workers_;
  const SourceFiles& files_;
  std::vector<int> experts_;
  std::optional<Residency::View> view_;
  std::vector<MatrixWriter> writers_;
  std::vector<std::vector<Band>> bands_;        // This has an entry for each partition.
  std::vector<MatrixWriter::Buffers> buffers_;  // This has one for each thread.
  bool has_begun_ = false;
};

}  // namespace hostmoe::moe
