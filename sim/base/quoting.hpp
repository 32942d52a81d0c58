#pragma once

#include <string>
#include <string_view>

namespace stepcast {

// Each keeps a user's text from meaning anything but itself. For the terminal, see `printable`.

/// One word for bash, quoted only where it has to be.
std::string shell_word(std::string_view text);

/// Text that a spreadsheet would take for a formula gets an apostrophe before it.
std::string csv_cell(std::string_view text);

/// For the content or a quoted attribute of an HTML or XML element.
std::string markup_text(std::string_view text);

/// A string for Graphviz, with its quotes.
std::string dot_string(std::string_view text);

}  // namespace stepcast
