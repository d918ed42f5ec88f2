#include "apps/paper_figures/figure_result.h"

#include <fmt/format.h>

#include "apps/support/report/output_file.h"
#include "apps/support/report/plot.h"

namespace fwdgrad::apps {

void FigureResult::save(const std::filesystem::path& folder, const std::string& name) const {
  const auto field = [](const auto& value) { return value ? fmt::to_string(*value) : ""; };
  std::string text = "panel,method,dimension,steps,lr,beta,repeat,quantity,value\n";
  for (const auto& datum : data) {
    text += fmt::format("{},{},{},{},{},{},{},{},{}\n", datum.panel, datum.method, datum.dimension,
                        field(datum.steps), field(datum.learning_rate), field(datum.beta),
                        field(datum.repeat), datum.quantity, datum.value);
  }
  OutputFile(folder / (name + ".csv")).append(text);
  save_figure(figure, folder, name);
}

}  // namespace fwdgrad::apps
