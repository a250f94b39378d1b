#pragma once

#include <boost/interprocess/mapped_region.hpp>

#include "common/files.h"

namespace fcvm {

// A whole file, mapped shared.
class SharedRegion {
 public:
  enum Access { READ_ONLY, READ_WRITE };

  SharedRegion(int fd, Access access)
      : region(Mappable{fd}, access == READ_ONLY ? boost::interprocess::read_only
                                                 : boost::interprocess::read_write) {}

  kj::ArrayPtr<kj::byte> bytes() const {
    return {static_cast<kj::byte*>(region.get_address()), region.get_size()};
  }

 private:
  struct Mappable {
    int fd;
    // NOLINTNEXTLINE(readability-identifier-naming): Boost's name.
    boost::interprocess::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
  };

  boost::interprocess::mapped_region region;
};

}  // namespace fcvm
