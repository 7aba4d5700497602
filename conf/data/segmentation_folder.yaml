source: segmentation_folder
path: ???
