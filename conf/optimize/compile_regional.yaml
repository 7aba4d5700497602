mode: compile_regional
channels_last: false
