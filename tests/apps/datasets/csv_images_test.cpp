#include "apps/support/datasets/csv_images.h"

#include "apps/datasets/samples.h"

namespace fwdgrad::testing {
namespace {

apps::LabelledImages read_as_csv(std::string_view text) {
  const TemporaryFolder folder;
  write_file(folder / "sample.csv", text);
  return apps::read_csv_images(folder / "sample.csv");
}

void require_csv_fault(const std::string& text, const std::string& cause) {
  CAPTURE(text.substr(0, 80));
  REQUIRE_THROWS_WITH(read_as_csv(text),
                      ContainsSubstring("sample.csv") && ContainsSubstring(cause));
}

std::string repeated_text(std::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) {
    result += text;
  }
  return result;
}

}  // namespace

TEST_CASE("A CSV file gives the same images however it was saved", "[csv]") {
  const std::string text =
      GENERATE("5,0,9,255,3\n1,2,0,0,7\n",          // Clean.
               "5;0;9;255;3\r\n1;2;0;0;7",          // No last line end.
               "5\t0\t9\t255\t3\r1\t2\t0\t0\t7\r",  // Excel for Mac.
               "\xef\xbb\xbf"
               "5,0,9,255,3\n1,2,0,0,7\n",                                   // A byte-order mark.
               "\n,,,,\n5,0,9,255,3,,\n \n\"\",\"\"\n1,2,0,0,7,\n\n",        // Empty cells.
               ",,label,a,b,c,d\n,,5,0,9,255,3\n,,1,2,0,0,7\n",              // From column C.
               "\"5\", \"0\",9 ,\"255\",3\n1, 2, 0, 0, 7\n",                 // Quotes and padding.
               "5.0,0.0,9.00,255.0,3.0\n1.0,2.0,0.0,0.0,7.0\n",              // Floats.
               "5,0;0,0;9,0;255,0;3,0\n1,0;2,0;0,0;0,0;7,0\n",               // Decimal commas.
               "# My digits\n5e+00 0e+00 9e+00 2.55e+02 3e+00\n1  2 0 0 7",  // numpy.savetxt.
               "label,1x1,1x2,2x1,2x2\n5,0,9,255,3\n1,2,0,0,7\n",            // Kaggle.
               "sep=;\nDigits, 2 by 2;;\n2024\n\ny;a;b;c;d\n5;0;9;255;3\n1;2;0;0;7\n",
               "MNIST 2024,,,,\n5,0,9,255,3\n1,2,0,0,7\n",  // A title and no header.
               "Label,0,1,2,3\n5,0,9,255,3\n1,2,0,0,7\n",   // pandas.
               ",0,1,2,3,4\n0,5,0,9,255,3\n1,1,2,0,0,7\n",  // With its index.
               ",Unnamed: 0,y,a,b,c,d\n0,70000,5,0,9,255,3\n1,8,1,2,0,0,7",  // Saved twice.
               "\"\",\"y\",\"a,b\",\"c\",\"d\",\"e\"\n\"1\",5,0,9,255,3\n\"2\",1,2,0,0,7\n",  // R.
               "p1,p2,p3,p4,y\n0,9,255,3,5\n2,0,0,7,1\n",  // The one name with no number.
               "ImageId,p1,p2,kind,p3,p4,index\n1,0,9,5,255,3,8\n2,2,0,1,0,7,9\n",
               "V1,V2,V3,V4,V5\n5,0,9,255,3\n1,2,0,0,7\n",           // R, with no names of its own.
               "X,label,p1,p2,p3,p4\n1,5,0,9,255,3\n2,1,2,0,0,7\n",  // R, read and saved again.
               "p1,p2,p3,p4,class\n0,9,255,3,'5'\n2,0,0,7,'1'\n");   // OpenML.
  CAPTURE(text);
  const auto images = read_as_csv(GENERATE(true, false) ? text : gzipped(text));
  REQUIRE(images.labels == std::vector{5, 1});
  REQUIRE(images.pixels == std::vector<uint8_t>{0, 9, 255, 3, 2, 0, 0, 7});
  REQUIRE(images.shape == std::vector<int64_t>{2, 2});
}

TEST_CASE("Pixels that make no square are one row", "[csv]") {
  REQUIRE(read_as_csv("5,0,9,255\n").shape == std::vector<int64_t>{3});
}

TEST_CASE("Column numbers are a header where they cannot be an image", "[csv]") {
  std::string numbers = "0";
  for (int column = 1; column < 784; ++column) {
    numbers += "," + std::to_string(column);
  }
  const auto header = GENERATE(true, false) ? numbers + ",784" : "0," + numbers;
  const auto images = read_as_csv(header + "\n7" + repeated_text(",1", 784));
  REQUIRE(images.labels == std::vector{7});
  REQUIRE(images.shape == std::vector<int64_t>{28, 28});

  REQUIRE(read_as_csv(numbers + ",0\n" + repeated_text("1,", 784) + "7").labels == std::vector{7});

  require_csv_fault("0,1,2,3,4\n5,0,9,255,3\n", "line 1 counts up from 0");
  REQUIRE(read_as_csv("y,a,b,c,d\n0,1,2,3,4\n").labels == std::vector{0});
}

TEST_CASE("A damaged first row is never taken for a title or a header", "[csv]") {
  const std::string row = GENERATE(
      "x,0,9,255,3", "x,1,2,3,4", "5,0,nine,255,3", "5,x,y,z,w", "five,0,9", "5,0,9", "5",
      ",0,9,255,3", "5,0,,255,3", "5,0,9,255,", "\"5,0,9,255,3", "5;0;9;255;3", "5|0|9|255|3",
      "5 0,9,255,3", "NaN,NaN,NaN,NaN,NaN", "#REF!,#REF!,#REF!,#REF!,#REF!", "\x01\x02");
  require_csv_fault(row + "\n1,2,0,0,7\n", "line 1");
  require_csv_fault("Digits\n" + row + "\n1,2,0,0,7\n", "line 2");
  require_csv_fault("label,a,b,c,d\n\n" + row + "\n1,2,0,0,7\n", "line 3");
}

TEST_CASE("A faulty CSV file is refused with its name, the place and the cause", "[csv]") {
  const std::string good = "5,0,9,255,3\r\n\r\n";
  require_csv_fault(good + "1,2,256,0,7", "line 3, column 3 has \"256\", but a pixel is");
  require_csv_fault(good + "1,2,0.5,0,7", "\"0.5\"");
  require_csv_fault(good + "1,2,nan,0,7", "\"nan\"");
  require_csv_fault(good + "-1,2,0,0,7", "\"-1\", but a label is");
  require_csv_fault(good + "99999999999,2,0,0,7", "0 to 65535");
  require_csv_fault(good + "1,2,0", "line 3 fills columns 1 to 3, but line 1 fills 1 to 5");
  require_csv_fault(good + "label,a,b,c,d", "line 3, column 1");
  require_csv_fault(repeated_text("shirt,0,9,255,3\n", 50), "line 1, column 1 has \"shirt\"");
  require_csv_fault("", "empty");
  require_csv_fault("label,a,b,c,d\n", "no row");
  require_csv_fault("<!DOCTYPE html>\n<html>404</html>", "web page");
  require_csv_fault("\xff\xfel", "UTF-16");
  require_csv_fault("PK\x03\x04", "zip archive");
  require_csv_fault(gzipped(good).substr(0, 20), "truncated");
}

TEST_CASE("A column that looks like a pixel or an index is the label only by name", "[csv]") {
  std::string counting;
  for (int row = 1; row <= 30; ++row) {
    counting += std::to_string(row) + ",0,9,255,3\n";
  }
  const auto corner = repeated_text("0,0,9,255,3\n", 99) + "16,0,9,255,3\n";
  for (const std::string header : {"", "p0,p1,p2,p3,p4\n", "a,b,c,d,e\n"}) {
    require_csv_fault(header + corner, "column 1 would be the label, but it is almost constant");
    require_csv_fault(header + counting, "column 1 would be the label, but it counts the rows");
  }
  require_csv_fault("number,p1,p2,p3,p4\n" + counting, "counts the rows");
  require_csv_fault("0,5,0,9,255,3\n1,1,2,0,0,7\n", "counts the rows");
  require_csv_fault("fold,p1,p2,p3,p4\n1,0,9,255,3\n1,2,0,0,7\n", "almost constant");
  require_csv_fault("fold,y,p1,p2,p3,p4\n1,5,0,9,255,3\n", R"(neither "fold" nor "y")");

  REQUIRE(read_as_csv("label,a,b,c,d\n" + counting).labels.back() == 30);
  REQUIRE(read_as_csv("label,a,b,c,d\n" + corner).labels.back() == 16);
  REQUIRE(read_as_csv("y,p1,p2,p3,p4\n" + corner).labels.back() == 16);
}

TEST_CASE("Few classes, a rare class and one image of each digit are labels", "[csv]") {
  const auto threes = repeated_text("3,0,9,255,3\n", 90);
  REQUIRE(read_as_csv(threes + repeated_text("8,0,9,255,3\n", 10)).labels.back() == 8);
  std::string digits;
  for (int digit = 0; digit < 10; ++digit) {
    digits += std::to_string(digit) + ",0,9,255,3\n";
  }
  REQUIRE(read_as_csv(digits).labels == std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
}

TEST_CASE("Lines are whole wherever the blocks of a long file end", "[csv]") {
  // Rows of 9 bytes put each of their bytes at the end of some block of 65,536.
  const auto text = "label,a,b\r\n" + repeated_text("7,10,25\r\n", 70000);
  REQUIRE(read_as_csv(text).labels == std::vector(70000, 7));
  require_csv_fault(text + "7,10", "line 70002 ");
}

TEST_CASE("A CSV file past a limit is refused", "[csv]") {
  require_csv_fault(std::string(apps::kMaxCsvLineBytes + 1, '1'), "limit of 16 MiB");
  const TemporaryFolder folder;
  write_file(folder / "sparse.csv", "");
  fs::resize_file(folder / "sparse.csv", apps::kMaxCsvBytes + 1);
  REQUIRE_THROWS_WITH(apps::read_csv_images(folder / "sparse.csv"),
                      ContainsSubstring("limit of 16 GiB"));
}

}  // namespace fwdgrad::testing
