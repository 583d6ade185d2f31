find_program(HOSTMOE_SPIN spin)
if(NOT HOSTMOE_SPIN)
  leave_out("the model checks: Spin was not found")
  return()
endif()

# check_model(<model> [MACROS <macro>...] [BREAKS <precaution>...]): it must be sound, and not without any one precaution.
function(check_model model)
  cmake_parse_arguments(PARSE_ARGV 1 check "" "" "MACROS;BREAKS")
  string(JOIN _ name model ${model} ${check_MACROS})
  set(arguments ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml ${check_MACROS})
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check sound ${arguments})
  set_tests_properties(${name} PROPERTIES COST 50) # Some take minutes, and must not be left to run alone at the end.
  foreach(precaution ${check_BREAKS})
    add_test(NAME ${name}_fails_with_${precaution} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check broken ${arguments}
                                                           BREAK_${precaution})
  endforeach()
endfunction()

check_model(wait_point BREAKS CHECK_BEFORE_FLAG CLEAR_FLAG_LATE NO_MUTEX)
check_model(tile_shares MACROS PHASES=2 BREAKS CHECK_BEFORE_LOAD NO_CLEARING)
check_model(tile_shares MACROS PHASES=3 ABSENT=2 BREAKS NO_SEARCH)
check_model(workers MACROS TILES STOP WORKERS=2 BREAKS NO_LAST_CHECK WAKE_BEFORE_PUBLISHING)
check_model(workers MACROS TILES WORKERS=3 BREAKS NO_RELAY)
check_model(workers MACROS TASKS WORKERS=3 BREAKS KEEP_NEED TRUST_ANY_AWAKE)
check_model(workers MACROS CALLER WORKERS=2 BREAKS NO_RECALL)
check_model(workers MACROS ASIDE WORKERS=2 BREAKS NO_RECALL_AT_TASK TRUST_BUSY_WORKER)
check_model(shared_cpu BREAKS SERVED_THOUGH_LEFT WAKE_BEFORE_LEAVING)
