mode: ctranslate2
channels_last: false
