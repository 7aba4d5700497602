source: image_folder
path: ???
