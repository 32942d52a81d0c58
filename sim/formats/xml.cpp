#include "sim/formats/xml.hpp"

#include <algorithm>
#include <boost/property_tree/ptree.hpp>
#include <boost/property_tree/xml_parser.hpp>
#include <sstream>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"

namespace stepcast {
namespace {

namespace pt = boost::property_tree;

constexpr std::size_t max_xml_bytes = 4 << 20;

int line_at(std::string_view text, std::size_t place) {
  return 1 + static_cast<int>(std::ranges::count(text.substr(0, place), '\n'));
}

/// The end of the tag or comment that starts at `start`, or npos.
std::size_t end_of_tag(std::string_view text, std::size_t start) {
  using Brackets = std::pair<std::string_view, std::string_view>;
  for (const auto& [opening, closing] : {Brackets{"<!--", "-->"}, {"<![CDATA[", "]]>"}, {"<?", "?>"}}) {
    if (text.substr(start).starts_with(opening)) return text.find(closing, start + opening.size());
  }
  std::size_t place = text.find_first_of("\"'>", start);
  while (place != std::string_view::npos && text[place] != '>') {
    place = text.find(text[place], place + 1);
    if (place != std::string_view::npos) place = text.find_first_of("\"'>", place + 1);
  }
  return place;
}

/// The library recurses without a limit, and lets any tag close any element.
void check_nesting(std::string_view text, const std::string& source) {
  std::vector<std::string_view> open;
  for (std::size_t start = text.find('<'); start != std::string_view::npos;) {
    const auto fail = [&](const std::string& problem) { throw InputError({source, line_at(text, start)}, problem); };
    const std::size_t end = end_of_tag(text, start);
    if (end == std::string_view::npos) fail("this tag never ends; the file may be cut short");
    const std::string_view tag = text.substr(start + 1, end - start - 1);
    const std::string_view name = tag.substr(0, tag.find_first_of(" \t\n"));
    // The library would end such a tag elsewhere, and so nest elements that are not counted here.
    const bool is_text = tag.starts_with("!--") || tag.starts_with("![CDATA[") || tag.starts_with('?');
    if (!is_text && tag.find_first_of(tag.starts_with('!') ? "<[" : "<") != std::string_view::npos) {
      fail("this tag is not closed before the next; add its > or its quotation mark");
    }
    if (tag.starts_with('/')) {
      if (open.empty()) fail("this tag closes nothing; remove it");
      if (open.back() != name.substr(1)) fail("</" + std::string(open.back()) + "> is missing before this tag");
      open.pop_back();
    } else if (!tag.starts_with('!') && !tag.starts_with('?') && !tag.ends_with('/')) {
      if (std::ssize(open) == max_document_depth) fail("the elements are nested too deeply");
      open.push_back(name);
    }
    start = text.find('<', end);
  }
  if (open.empty()) return;
  throw InputError({source, line_at(text, text.find_last_not_of(" \t\n"))},
                   "the file ends inside <" + std::string(open.back()) + ">; it may be cut short");
}

XmlElement element_of(const std::string& name, const pt::ptree& tree) {
  XmlElement element{name};
  for (const auto& [key, child] : tree) {
    if (key != "<xmlattr>") {
      element.children.push_back(element_of(key, child));
      continue;
    }
    for (const auto& [attribute, value] : child) element.attributes[attribute] = value.data();
  }
  return element;
}

}  // namespace

std::string_view XmlElement::attribute(std::string_view key) const {
  const auto found = attributes.find(key);
  return found == attributes.end() ? std::string_view() : found->second;
}

const XmlElement* XmlElement::child(std::string_view wanted) const {
  const auto found = std::ranges::find(children, wanted, &XmlElement::name);
  return found == children.end() ? nullptr : &*found;
}

XmlElement parse_xml(std::string_view text, const std::string& source) {
  if (text.size() > max_xml_bytes) {
    throw InputError({source}, "is larger than the limit of 4 MiB for XML; give the topology of one node");
  }
  check_nesting(text, source);
  std::istringstream stream{std::string(text)};
  pt::ptree tree;
  try {
    pt::read_xml(stream, tree, pt::xml_parser::no_comments);
  } catch (const pt::xml_parser_error& error) {
    throw InputError({source, static_cast<int>(error.line())}, "this is not valid XML: " + error.message());
  }
  return element_of("", tree);
}

}  // namespace stepcast
